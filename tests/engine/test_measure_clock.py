"""`kvfill bench` on vLLM's own engine core, with a device whose every step takes 5 ms."""

import json
from functools import partial

import numpy as np
import pytest

from kvfill.measure import diff, load
from kvfill.measure.engines import warm_up
from kvfill.measure.engines.warm_up import TIMED_SECONDS, WARM_UP_SECONDS
from kvfill.measure.results.timer import time_run
from tests.support.engines import NGRAM
from tests.support.processes import in_process, kvfill
from tests.support.tokens import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.latest_only]

FLAGS = [
    *("--distributed-executor-backend", "tests.support.known_clock.Executor"),
    *("--enforce-eager", "--block-size", "32", "--repeats", "2", "--strategy", "random"),
]


def use_a_virtual_clock(settings):
    """Output processing takes a second by it, so no step can include any unnoticed."""
    from vllm.v1.engine.output_processor import OutputProcessor

    from kvfill.measure.engines.local import engine as in_process
    from kvfill.measure.engines.local import step_timer
    from tests.support.known_clock import Device, VirtualClock

    warm_up.WARM_UP_SECONDS, warm_up.TIMED_SECONDS = WARM_UP_SECONDS, TIMED_SECONDS
    Device.clock = clock = VirtualClock()
    in_process.perf_counter = step_timer.perf_counter = clock.now
    process_outputs = OutputProcessor.process_outputs

    def slowly(*args, **kwargs):
        clock.seconds += 1
        return process_outputs(*args, **kwargs)

    OutputProcessor.process_outputs = slowly
    for name, value in settings.items():
        setattr(Device, name, value)


@pytest.fixture
def bench(tiny, tmp_path):
    def bench(*arguments, **device):
        arguments = "bench", tiny("llama"), *arguments, *FLAGS, "--json", tmp_path / "r.json"
        done = kvfill(*arguments, before=partial(use_a_virtual_clock, device))
        assert done.code == 0, done.err
        return load(tmp_path / "r.json"), done.out

    return bench


def test_the_step_is_the_devices_whatever_the_stream_interval(bench):
    arguments = "--context", "64", "--batch", "1,64", "--stream-interval", "10"
    result, shown = bench(*arguments, is_gpu=True, compile_ms=3000)
    assert [point.batch for point in result.points] == [1, 64]
    for point in result.points:
        times = point.tpot_ms, point.tpot_ms_mean, point.step_ms_p99, point.device_step_ms
        assert times == pytest.approx([5] * 4)
        assert 2000 <= 5 * point.timed_steps < 2200  # A GPU is timed for two seconds.
        assert (point.power_w, point.clock_mhz, point.cuda_graph) == (697, 1830, False)
        assert point.admission_ms == pytest.approx(5)  # with none of the sampler's compiling
    assert (result.warnings, result.provenance.async_scheduling) == ([], True)
    assert shown.splitlines()[2].split()[:6] == ["64", "64", "5.00", "±", "0.00", "12800"]


def test_a_gpu_that_rests_during_admission_reads_the_power_of_its_steps(bench):
    result, _ = bench(
        "--context", "64,3k", "--batch", "8", is_gpu=True, ms_to_admit=100, step_ms=20
    )
    assert [point.power_w for point in result.points] == [697, 697]
    # Only the longer context leaves room for the steps that bring the card back under load.
    (caveat,) = result.caveats
    assert (caveat.kind, caveat.message[:15]) == ("rested_gpu", "At context 64, ")


def test_blocks_held_by_the_last_run_do_not_shrink_the_answer(bench):
    arguments = "--context", "2k", "--max-tpot-ms", "100", "--speculative-config", NGRAM
    result, shown = bench(*arguments, accepted_per_step=0)
    (found,) = result.max_batch
    assert (found.batch, found.limited_by) == (15, "the KV cache")  # 999 blocks, and 66 for each
    for point in result.points:
        assert (point.acceptance_length, point.accepted_tokens, point.preemptions) == (1, 0, 0)
        assert point.drafted_tokens == 3 * point.batch * point.timed_steps
        assert point.device_step_ms is None
    assert "* TPOT and tokens/s are not those of real traffic" in shown


def test_a_mix_fills_the_cache_to_its_last_request_with_no_preemption(bench):
    result, shown = bench("--context", "100..3900", "--max-tpot-ms", "6", "--percentile", "90")
    (found,) = result.max_batch
    # 999 blocks of 32 tokens, and about 64 for a request of the mean length.
    assert (found.context, found.batch, found.limited_by) == (2000, 15, "the KV cache")
    fullest = result.points[-1]
    assert (fullest.preemptions, fullest.percentile_ms) == (0, pytest.approx(5))
    assert fullest.cache_usage == pytest.approx(15 * 63 / 999, rel=0.01)
    said = " ".join(shown.split())
    assert "holds 15 users under" in said
    assert "every 5.00 ms on average (90% of them within 5.00 ms), which makes 3000 tok" in said


def test_diff_passes_a_second_run_and_fails_a_slower_device(bench):
    first, again, slower = (bench("--context", "64", step_ms=ms)[0] for ms in (5, 5, 6))
    assert [diff(first, other, fail_over=10).failed for other in (again, slower)] == [False, True]


def test_forced_acceptance_is_recognised(bench):
    forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    result, _ = bench(
        "--batch", "4", "--speculative-config", json.dumps(json.loads(NGRAM) | forced)
    )
    (point,) = result.points
    assert (point.acceptance_length, point.tpot_ms) == pytest.approx((3, 5 / 3))
    assert result.provenance.forced_acceptance_length == pytest.approx(3)
    assert result.warnings == ["vLLM forces an acceptance length of 3, whatever the cache holds."]


def on_the_clock(function, model, words, device):
    from kvfill.log import WarningCollector
    from kvfill.measure.engines.flags import EngineFlags
    from kvfill.measure.engines.local.engine import running_engine
    from kvfill.measure.progress import ignore
    from tests.support import known_clock

    use_a_virtual_clock(device)
    flags = EngineFlags(str(model), [*known_clock.FLAGS, "--block-size", "32", *words])
    flags.args.distributed_executor_backend = known_clock.Executor  # A name is refused stages.
    with running_engine(flags, "random", WarningCollector(), ignore) as engine:
        return function(engine)


def batch_of(size):
    return [prompt_of(20, seed) for seed in range(size)]


def run_around_the_largest_graph(engine):
    return [engine.run(batch_of(size), 12) for size in (16, 17)]


def test_a_gpu_tells_its_own_step_its_power_and_whether_a_graph_ran(tiny):
    graphs = {"mode": "FULL_DECODE_ONLY", "max_decode_cudagraph_capture_requests": 16}
    device = {"is_gpu": True, "is_async": False, "host_ms": 2, "graphs": graphs}
    within, past = in_process(on_the_clock, run_around_the_largest_graph, tiny("llama"), [], device)
    for run in (within, past):
        timing = time_run(run)
        assert (timing.device_step_ms, *timing.step_ms) == pytest.approx([5] + [7] * 7)
        assert (run.power_w, run.clock_mhz) == (697, 1830)
    assert (within.cuda_graph, within.caveats, past.cuda_graph) == (True, [], False)
    ((kind, message),) = [(each.kind, each.message) for each in past.caveats]
    assert kind == "past_cuda_graphs"
    assert "which holds 16 requests" in message
    assert message.endswith("raise -cc.max_decode_cudagraph_capture_requests")


def ours_and_arrivals_ms(engine):
    """The second is a step of the same requests, when they come to vLLM one in each turn."""
    from kvfill.measure.backend import BatchShape
    from tests.support.known_clock import Device

    ours = time_run(engine.run(batch_of(64), 32))
    waiting, times = batch_of(64), []
    first = engine.loop.add(waiting.pop(), 200)
    while engine.loop.has_work:
        if waiting:
            engine.loop.add(waiting.pop(), 200)
        outputs = engine.loop.step().outputs
        if any(output.request_id == first.request_id for output in outputs):
            times.append(Device.clock.now())
    limits = [engine.exceeded_limit(BatchShape({20: size}, 8, False)) for size in (128, 129)]
    return ours.tpot_ms_mean, ours.step_ms_median, 1000 * np.diff(times[100:190]).mean(), limits


@pytest.mark.parametrize("is_async", [True, False])
def test_two_stages_take_the_step_of_staggered_arrivals(is_async, tiny):
    words = ["-pp=2", "--max-num-scheduled-tokens", "64", "--max-num-seqs", "200"]
    device = {"step_ms": 1, "ms_per_request": 0.1, "is_async": is_async}
    *ours, arrivals, limits = in_process(
        on_the_clock, ours_and_arrivals_ms, tiny("llama"), words, device
    )
    # Half the batch on each stage. All of it at once would take 2 x 7.4 ms.
    assert ours == pytest.approx([2 * 4.2] * 2)
    assert ours == pytest.approx([arrivals] * 2, rel=0.05)
    assert limits == [None, "--max-num-scheduled-tokens"]
