"""A user's script, written against kvfill 0.3.0. It runs beside `model` and that release's files."""

from kvfill import measure

flags = ["--enforce-eager", "--dtype", "float32", "--block-size", "32", "--max-model-len", "512"]
config = measure.SizeConfig(
    model="model",
    engine_flags=[*flags, "--kv-cache-memory-bytes", "16M"],
    prompts="trace.jsonl",
    time_unit="ms",
    max_tpot_ms=1000,
    window=2,
    price_per_gpu_hour=2.5,
    json_path="script.json",
)
seen = []
result = measure.size(config, progress=seen.append)
assert isinstance(result, measure.SizeResult) and result.complete
assert all(isinstance(trial, measure.Trial) for trial in result.trials)
assert all(isinstance(caveat, measure.Caveat) for caveat in result.caveats)
assert measure.load("script.json") == result
assert isinstance(measure.diff(result, "script.json"), measure.DiffResult)
print(result.replicas)
