"""The Python API, and warnings from every worker."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from kvfill.measure import load
from tests.support.by_hand import KV, LLAMA, NORM, ROW
from tests.support.engines import flags_for, write_prompts
from tests.support.processes import ENGINE_ENVIRONMENT, ROOT, in_process, kvfill
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine

STATE = """
import os, sys
def state():
    descriptors = {n: os.path.realpath(f"/proc/self/fd/{n}") for n in range(64)}
    return dict(os.environ), descriptors, "vllm" in sys.modules
before = state()
"""
SECOND_CALL = """
from kvfill import measure
folder = measure.RecordConfig(
    model=config.model, engine_flags=config.engine_flags, prompts="p.jsonl", out="recording"
)
assert measure.record(folder) == measure.RecordResult(recorded=1, total=1, agrees_with_prefill=True)
assert state() == before
"""


def test_the_documented_script_runs_and_leaves_its_process_fit_for_another_call(tiny, tmp_path):
    script = re.search(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S)[1]
    assert len(script.splitlines()) <= 10
    script = re.sub(r'model = "[^"]*"', f"model = {str(tiny('llama'))!r}", script)
    write_prompts(tmp_path / "p.jsonl", [prompt_of(40)])
    (tmp_path / "sweep.py").write_text(STATE + script + SECOND_CALL)
    environment = os.environ | ENGINE_ENVIRONMENT
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
    done = subprocess.run(
        [sys.executable, "sweep.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    points = load(tmp_path / "results.json").points
    assert [(p.context, p.batch, p.prefilled_tokens) for p in points] == [
        (context, batch, 0) for context in (512, 2048) for batch in (1, 4)
    ]
    shown = [f"{point.context} {point.batch} {point.tpot_ms:.1f} ms" for point in points]
    assert done.stdout.splitlines()[-5:] == ["[4/4] Measured", *shown]


def silence_logging():
    import logging

    os.environ.update(VLLM_CONFIGURE_LOGGING="0", VLLM_LOGGING_LEVEL="ERROR")
    logging.disable()


def test_every_ranks_warnings_reach_the_result_with_logging_off(tiny, tmp_path):
    done = kvfill(
        *("bench", "vllm", "serve", tiny("llama"), "--port", "8000", "--host", "localhost"),
        *("--strategy", "tests.support.worried:Worried", "--json", tmp_path / "r.json"),
        *flags_for("llama", "-tp", "2", "--output-len", "8", "--repeats", "1", "--explain"),
        before=silence_logging,
    )
    assert done.code == 0, done.err
    result = load(tmp_path / "r.json")
    warnings = [caveat.message for caveat in result.caveats if caveat.kind == "connector"]
    assert sorted(warnings) == ["from rank 0", "from rank 1", "from the scheduler"]
    assert set(warnings) <= set(result.warnings)
    assert [(done.out + done.err).count(warning) for warning in warnings] == [1, 1, 1]
    assert done.err.count("has a use for them: --port, --host\n") == 1
    assert (result.provenance.devices, result.provenance.tensor_parallel_size) == (2, 2)
    # A rank has half of each matrix and of the KV heads, and every norm whole.
    explanation, norms = result.points[0].explanation, 9 * NORM
    assert explanation.weight_bytes == 4 * ((LLAMA - norms + ROW) // 2 + norms)
    assert explanation.kv_bytes == 4 * 4 * (1024 + 4) * KV // 2
    assert explanation.parts_ms["communication"] > 0


@pytest.mark.both_engines
def test_record_bench_and_compare_work_together(tiny, tmp_path):
    prompts = ["--prompts", write_prompts(tmp_path / "p.jsonl", [prompt_of(40)])]
    replay = json.dumps({"name": "replay", "path": str(tmp_path / "recording")})
    timing = ["--output-len", "4", "--repeats", "2", "--strategy", replay, "--json"]
    for command, *arguments in [
        ["record", *prompts, "--out", tmp_path / "recording"],
        ["bench", "--context", "40", *timing, tmp_path / "bench.json"],
        ["compare", *prompts, *timing, tmp_path / "compare.json"],
    ]:
        done = kvfill(command, tiny("llama"), *arguments, *flags_for("llama"))
        assert done.code == 0, done.err
    (point,) = load(tmp_path / "bench.json").points
    assert (point.fidelity, point.prefilled_tokens, point.fill_ms > 0) == ("exact", 0, True)
    real, replayed = load(tmp_path / "compare.json").runs.values()
    assert (real.prefilled_tokens, replayed.prefilled_tokens) == (39, 0)
    assert (replayed.token_agreement, replayed.non_finite_logits) == (1, 0)


def dfly_refusal(connector):
    """DFly checks the connector, then LoRA. So a refusal of LoRA shows that the first passed."""
    from vllm.config import KVTransferConfig
    from vllm.models.hy_v4.common import dfly_speculator

    from kvfill.measure.engines.recipe_connector import own_transfer_config

    transfer = KVTransferConfig(
        **own_transfer_config(None, "kvfill.core.vllm.own_engine", "random")
    )
    transfer.kv_connector = connector or transfer.kv_connector
    config = SimpleNamespace(
        cache_config=SimpleNamespace(cache_dtype="auto"),
        speculative_config=SimpleNamespace(kv_cache_dtype=None),
        kv_transfer_config=transfer,
        lora_config=object(),
    )
    with pytest.raises(ValueError, match="DFly") as refused:
        dfly_speculator.HYV4DFlySpeculator.__init__(None, config, None)
    return str(refused.value)


@pytest.mark.latest_only
def test_a_model_that_admits_connectors_by_name_admits_the_commands():
    assert "only with NixlConnector" in in_process(dfly_refusal, "KVFillConnector")
    assert "LoRA" in in_process(dfly_refusal, None)
