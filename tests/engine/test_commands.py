"""`kvfill bench`, `record` and `compare` on a real engine."""

import csv
import json
import os
import re
import resource
import shutil
import signal
from functools import partialmethod
from pathlib import Path

import pytest

from kvfill.core.recording.reader import RecordingReader
from tests.support.engines import NGRAM, SMOLLM, SMOLLM_FLAGS, flags_for, write_prompts
from tests.support.processes import ROOT, kvfill
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine

FLAGS = flags_for("llama")
QUICK = ["--output-len", "8", "--repeats", "2"]


def results_of(tmp_path, *arguments, code=0, before=None):
    done = kvfill(*arguments, "--json", tmp_path / "out.json", before=before)
    assert done.code == code, done.err
    return json.loads((tmp_path / "out.json").read_text()), done


def test_a_grid_with_impossible_points_finishes_and_says_why(tiny, tmp_path):
    grid = ["--context", "100,2k,4k,8k", "--batch", "1,20", "--max-tpot-ms", "1e6"]
    files = ["--csv", tmp_path / "out.csv", "--html", tmp_path / "out.html"]
    arguments = ["bench", tiny("llama"), *grid, *QUICK, *files, *FLAGS, "--max-num-seqs", "24"]
    results, done = results_of(tmp_path, *arguments)
    # 1024 blocks less the null block, and 65 for each request.
    skipped = [
        (each["context"], each["batch"], each["largest_batch"]) for each in results["skipped"]
    ]
    assert skipped == [(2048, 20, 15), (4088, 20, 7), (8192, 1, 0), (8192, 20, 0)]
    assert "* Context 4096 was measured at 4088" in done.out
    assert "it exceeds the KV cache. The largest batch that fits is 15." in done.out
    assert "maximum length of 4096 tokens, which is set by the model" in done.out
    largest = [(each["batch"], each["limited_by"]) for each in results["max_batch"]]
    assert largest[:3] == [(24, "--max-num-seqs"), (15, "the KV cache"), (7, "the KV cache")]
    for point in results["points"]:
        assert (point["prefilled_tokens"], point["preemptions"]) == (0, 0)
        assert point["tokens_per_s"] == pytest.approx(1000 * point["batch"] / point["tpot_ms_mean"])
        assert 0 < point["step_ms_median"] <= point["step_ms_p90"] <= point["step_ms_p99"]
        assert 0 < point["fill_ms"] < point["admission_ms"]
        assert point["timed_steps"] == 2 * 4  # 8 tokens: the first, 2 of warm-up, 4, and the last
    origin = results["provenance"]
    assert origin["strategy"] == {"name": "random", "seed": 0, "mean": 0.0, "std": 1.0}
    assert "--block-size 32" in origin["engine_flags"]
    assert (origin["devices"], origin["max_tpot_ms"], origin["kv_cache_dtype"]) == (
        1,
        1e6,
        "float32",
    )
    assert (origin["kv_cache_tokens"], origin["cuda_graph_mode"]) == (1024 * 32, "NONE")
    assert origin["attention_backend"].isupper()
    with (tmp_path / "out.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(results["points"]) + 4
    assert {row["vllm"] for row in rows} == {origin["vllm"]}
    assert (tmp_path / "out.html").read_text().count('src="data:image/svg+xml') == 3
    assert "INFO" not in done.out + done.err


def test_a_real_prefill_is_marked_and_a_target_can_be_out_of_reach(tiny, tmp_path):
    grid = ["--context", "300", "--batch", "4", "--strategy", "prefill", "--max-tpot-ms", "1e-6"]
    chunked = ["--max-num-batched-tokens", "128"]
    results, done = results_of(tmp_path, "bench", tiny("llama"), *grid, *QUICK, *FLAGS, *chunked)
    assert [point["prefilled_tokens"] for point in results["points"]] == [299, 4 * 299]
    assert "* Context 300, batch 4: 1196 tokens were really prefilled." in done.out
    nobody = {"batch": 0, "batch_low": 0, "batch_high": 0, "tpot_ms": None}
    assert results["max_batch"] == [
        {"context": 300, "limited_by": "--max-tpot-ms", "mix": None, **nobody}
    ]


def test_an_engine_that_cannot_start_gets_one_line(tiny):
    done = kvfill(
        "bench", tiny("llama"), *FLAGS, "--max-model-len", "4096", "--kv-cache-memory-bytes", "1M"
    )
    assert done.code == 1
    assert done.err.splitlines()[1].startswith("kvfill: the engine failed to start: To serve")
    assert len(done.err.splitlines()) == 2
    log = Path(re.search(r"log is in (.*)\)", done.err)[1])
    assert "INFO" in log.read_text()
    log.unlink()


def fill_the_disk():
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000))


def leave_little_disk():
    usage = shutil.disk_usage(".")
    shutil.disk_usage = lambda path: usage._replace(free=100_000)


def test_recording_stops_for_the_disk_resumes_repairs_and_feeds_bench(tiny, tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", [prompt_of(n, n) for n in (100, 120, 400)])
    out = tmp_path / "recording"
    record = ["record", tiny("llama"), "--prompts", file, "--out", out, *FLAGS]

    def recorded():
        recording = RecordingReader(out)
        recording.open_rank(0, verify=True)
        assert len(list(out.rglob("*"))) == 2 + len(recording.manifest.prompts)
        return [out / prompt.files[0].path for prompt in recording.manifest.prompts]

    done = kvfill(*record, before=leave_little_disk)
    assert (done.code, recorded()) == (1, [])
    assert "not enough disk space" in done.err
    done = kvfill(*record, before=fill_the_disk)
    assert done.code == 1
    assert "Its 2 finished prompts are kept" in done.err
    kept, damaged = recorded()
    written = kept.stat().st_mtime_ns
    os.truncate(damaged, 1000)
    done = kvfill(*record)
    assert "2 prompts to record, 1 already there. Expected size: 1.06" in done.err
    assert (len(recorded()), kept.stat().st_mtime_ns) == (3, written)

    replay = json.dumps({"name": "replay", "path": str(out)})
    grid = ["--context", "110,1k", "--batch", "2,3", "--strategy", replay]
    results, _ = results_of(tmp_path, "bench", tiny("llama"), *grid, *QUICK, *FLAGS)
    fidelities = [point["fidelity"] for point in results["points"]]
    assert fidelities == ["exact", "exact+stitched", "stitched", "stitched"]


@pytest.mark.very_slow
def test_with_speculation_only_replay_accepts_what_real_prefill_does(tmp_path):
    prompts = ["--prompts", ROOT / "LICENSE", "--context", "300", "--count", "1"]
    timing = [
        "--output-len",
        "24",
        "--repeats",
        "2",
        "--strategy",
        "replay",
        "--strategy",
        "random",
    ]
    engine = [*SMOLLM_FLAGS, "--speculative-config", NGRAM]
    results, _ = results_of(tmp_path, "compare", SMOLLM, *prompts, *timing, *engine)
    real, replay, random = (results["runs"][name] for name in ("prefill", "replay", "random"))
    assert (replay["token_agreement"], replay["prefilled_tokens"]) == (1.0, 0)
    assert replay["accepted_tokens"] == real["accepted_tokens"] > random["accepted_tokens"]
    assert random["token_agreement"] < 0.5
    assert replay["acceptance_length"] > random["acceptance_length"] >= 1
    assert not random["within_tolerance"]


def test_compare_counts_experts_and_bad_logits_and_shares_no_cache(tiny, tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", [prompt_of(100, seed) for seed in range(4)])
    arguments = ["compare", tiny("moe"), "--prompts", file, *QUICK, *flags_for("moe")]
    results, done = results_of(tmp_path, *arguments, "--html", tmp_path / "out.html")
    runs = results["runs"]
    assert list(runs) == ["prefill", "constant", "none", "outliers", "random", "replay", "real"]
    # These prompts are shorter than the tail that `real` computes.
    agreeing = [name for name in runs if runs[name]["token_agreement"] > 0.5]
    assert agreeing == ["prefill", "replay", "real"]
    assert runs["replay"]["distinct_experts"] == runs["prefill"]["distinct_experts"]
    assert all(2 <= run["distinct_experts"] <= 8 for run in runs.values())
    assert all(run["non_finite_logits"] == 0 for run in runs.values())
    within = [name for name in runs if runs[name]["within_tolerance"]]
    assert results["recommended"] in (within or [None])
    verdict = f"The cheapest strategy within 5% of real prefill is {results['recommended']!r}."
    assert done.out.splitlines()[-1].startswith(verdict if within else "No strategy ")
    assert runs["replay"]["hottest_expert_load"] == runs["prefill"]["hottest_expert_load"] > 1
    assert (tmp_path / "out.html").read_text().count('src="data:image/svg+xml') == 4

    huge = ["--strategy", '{"name": "constant", "value": 3e38}', "--strategy", "none"]
    results, _ = results_of(tmp_path, *arguments, *huge)
    assert results["runs"]["constant"]["non_finite_logits"] > 0
    # `none` reads whatever is in its blocks, and here it runs just after those overflows.
    assert results["runs"]["none"]["non_finite_logits"] == 0


def as_a_later_vllm_without_a_name():
    import vllm
    from vllm.v1.core.sched.output import SchedulerOutput

    vllm.__version__ = "0.99.0"
    del SchedulerOutput.kv_connector_block_state
    del SchedulerOutput.__annotations__["kv_connector_block_state"]
    SchedulerOutput.__init__ = partialmethod(SchedulerOutput.__init__)


@pytest.mark.both_engines
def test_on_a_later_vllm_only_the_feature_that_lost_a_name_stops(tiny, tmp_path):
    later = as_a_later_vllm_without_a_name
    done = kvfill("record", tiny("llama"), "--out", tmp_path / "r", *FLAGS, before=later)
    assert (done.code, "Starting vLLM" in done.err) == (1, False)
    assert "vLLM 0.99.0 lacks vllm.v1.core.sched.output.SchedulerOutput." in done.err
    grid = "--context", 40, "--starts", 2, "--output-len", 4, "--repeats", 1
    done = kvfill("bench", tiny("llama"), *grid, *FLAGS, before=later)
    assert (done.code, (done.out + done.err).count("vLLM 0.99.0 is newer than")) == (0, 1)
