"""A user's script, written against kvfill 0.2.0. It runs beside `model` and that release's files."""

from kvfill import measure

flags = ["--enforce-eager", "--dtype", "float32", "--block-size", "32", "--max-model-len", "512"]
config = measure.BenchConfig(
    model="model",
    engine_flags=[*flags, "--kv-cache-memory-bytes", "16M"],
    prompts="trace.jsonl",
    batches=[2],
    strategy={"name": "constant"},
    output_len=8,
    repeats=2,
    csv_path="script.csv",
)
seen = []
result = measure.bench(config, progress=seen.append)
assert isinstance(result, measure.BenchResult) and result.complete
assert isinstance(seen[-1], measure.Progress) and seen[-1].result == result
assert measure.Progress("a notice", 0, None, None).total is None
assert all(isinstance(warning, str) for warning in result.warnings)
assert measure.load("script.csv").points == result.points
assert not measure.diff(result, "script.csv", fail_over=5).failed
for point in result.points:
    print(point.mix, point.context, point.batch, point.fidelity, point.fill_ms > 0)
try:
    measure.load("script.py")
except measure.KVFillError:
    print("refused")
