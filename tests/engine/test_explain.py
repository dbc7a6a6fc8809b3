"""`kvfill bench --explain` on real engines. Weights and KV take four bytes a number."""

import json
import os
import signal
from functools import partial

import pytest

from kvfill.measure import load
from tests.support import drafters
from tests.support.by_hand import (
    ATTENTION,
    EXPERT,
    HEAD,
    HIDDEN,
    KV,
    LLAMA,
    LLAMA_LAYER,
    MOE_LESS_EXPERTS,
    NORM,
    ROW,
)
from tests.support.engines import flags_for
from tests.support.processes import kvfill

pytestmark = pytest.mark.engine

LENGTH = 100 + 8 // 2  # halfway through the output


def explain(model, folder, *flags, batches="2", before=None):
    done = kvfill(
        *("bench", model, "--context", "100", "--batch", batches, "--output-len", "8"),
        *("--repeats", "1", "--strategy", "random", "--explain", "--json", folder / "r.json"),
        *flags,
        before=before,
    )
    assert done.code == 0, done.err
    return load(folder / "r.json"), done.out


def break_from_batch_2_on(folder):
    """At 2 counting experts fails, at 3 the profiler, at 4 the engine, and at 6 its process."""
    from torch.profiler import profile
    from vllm.v1.core.sched.scheduler import Scheduler

    from kvfill.measure.explain import watch
    from kvfill.measure.explain.explainer import Explainer

    explain_point, start, expert_bytes = Explainer.__call__, profile.start, watch.expert_bytes

    def fail(*args):
        raise RuntimeError("it broke.\nHere is a long hint.")

    def explain_or_fail(explainer, point, *rest):
        def start_and_tell(profiler):
            request = explainer._engine.scheduler.running[0]
            (folder / "profiled from").write_text(str(request.num_output_tokens))
            start(profiler)

        watch.expert_bytes = fail if point.batch == 2 else expert_bytes
        profile.start = fail if point.batch == 3 else start_and_tell
        if point.batch == 4:
            Scheduler.update_from_output = fail
        if point.batch == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        return explain_point(explainer, point, *rest)

    Explainer.__call__ = explain_or_fail


def test_an_moe_is_explained_and_no_failure_loses_a_point(tiny, tmp_path):
    result, shown = explain(
        *(tiny("moe"), tmp_path, *flags_for("moe"), "--output-len", "48"),
        batches="1,2,3,4,5,6",
        before=partial(break_from_batch_2_on, tmp_path),
    )
    assert (result.complete, len(result.points)) == (True, 6)
    assert 10 <= int((tmp_path / "profiled from").read_text()) <= 16  # 20 steps amid 48
    one, two, three, *failed = (point.explanation for point in result.points)
    # A token goes to two experts in each of two layers.
    assert one.weight_bytes == 4 * (MOE_LESS_EXPERTS + 2 * 2 * EXPERT + ROW)
    assert one.kv_bytes == 4 * 2 * (100 + 48 // 2) * KV
    seconds = result.points[0].step_ms_median / 1000
    assert one.achieved_gb_per_s == pytest.approx((one.weight_bytes + one.kv_bytes) / seconds / 1e9)
    assert one.peak_gb_per_s > 0
    timed = {part for part, ms in one.parts_ms.items() if ms}
    assert {"attention", "matrix_products", "experts", "sampling"} <= timed
    assert "communication" not in timed
    assert "of the step, and the step moves 1.07 MB of weights" in shown

    assert (two.weight_bytes, two.achieved_gb_per_s) == (None, None)
    assert two.parts_ms["experts"] > 0
    experts = (three.weight_bytes / 4 - MOE_LESS_EXPERTS - 3 * ROW) / EXPERT / 2
    assert 2 < experts <= 6
    assert (three.kv_bytes, three.parts_ms, failed) == (3 * one.kv_bytes, {}, [None] * 3)
    said = {caveat.kind: caveat.message for caveat in result.caveats}
    assert said["weight_bytes_unknown"].endswith("counting the chosen experts failed: it broke.")
    assert "killed by signal 9" in said["ended_while_explaining"]
    assert said["ended_while_explaining"] in shown
    assert said["parts_unknown"].endswith("because the profiler failed: it broke.")
    assert said["not_explained"].endswith("it broke. Likewise at context 100, batch 4.")


@pytest.mark.very_slow
def test_a_pipelines_stage_reads_its_weights_for_each_microbatch(tiny, tmp_path):
    flags = [each for each in flags_for("llama") if each != "--enforce-eager"]
    compiled = ["--compilation-config", '{"mode": 2, "backend": "eager"}']
    result, _ = explain(tiny("llama"), tmp_path, *flags, *compiled, "-pp", "2", batches="1,4")
    one, four = (point.explanation for point in result.points)
    last_stage = 4 * (2 * LLAMA_LAYER + NORM + HEAD)
    assert (one.weight_bytes, one.kv_bytes) == (last_stage, 4 * 2 * LENGTH * KV)
    assert (four.weight_bytes, four.kv_bytes) == (2 * last_stage, 4 * one.kv_bytes)


@pytest.mark.very_slow
def test_a_draft_model_is_read_once_for_each_draft(tiny, tmp_path):
    draft = {"model": str(tiny("llama", 1)), "method": "draft_model", "num_speculative_tokens": 3}
    flags = flags_for("llama", "--speculative-config", json.dumps(draft))
    (point,) = explain(tiny("llama"), tmp_path, *flags)[0].points
    rows = 2 * (4 + 4 + 2)  # The drafter takes the target's four tokens, and then one at a time.
    assert point.explanation.weight_bytes == 4 * ((1 + 3) * LLAMA + rows * ROW)
    assert point.explanation.kv_bytes == 4 * (1 + 3) * 4 * 2 * LENGTH * KV


@pytest.mark.latest_only
@pytest.mark.slow
def test_eagle_3_reads_its_layer_and_head_for_each_draft_and_its_input_once(tiny, tmp_path):
    model, speculation = drafters.eagle3(tiny("llama"), tmp_path / "drafter")
    speculation = json.dumps(speculation | {"num_speculative_tokens": 2})
    flags = flags_for("llama", "--speculative-config", speculation)
    (point,) = explain(model, tmp_path, *flags, batches="1")[0].points
    # Its attention takes two inputs, each with a norm.
    each_pass = LLAMA_LAYER + ATTENTION - 4 * 32 * HIDDEN + 2 * NORM + HEAD
    weights = LLAMA + 2 * each_pass + 3 * HIDDEN * HIDDEN + (3 + 3 + 1) * ROW
    assert point.explanation.weight_bytes == 4 * weights
    assert point.explanation.kv_bytes == 4 * (4 + 2) * LENGTH * KV


@pytest.mark.latest_only
@pytest.mark.slow
def test_with_expert_parallel_a_device_reads_only_the_experts_that_it_holds(tiny, tmp_path):
    everyone = tiny("moe", changes='{"num_experts_per_tok": 16}')
    flags = flags_for("moe", "-tp", "2", "--enable-expert-parallel")
    (point,) = explain(everyone, tmp_path, *flags)[0].points
    dense = MOE_LESS_EXPERTS - (2 * ATTENTION + HEAD) // 2
    assert point.explanation.weight_bytes == 4 * (dense + 2 * 8 * EXPERT + ROW)
