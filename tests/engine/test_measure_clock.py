"""`kvfill bench` on vLLM's own engine core, with a device whose every step takes 5 ms."""

import json
from functools import partial

import pytest

from kvfill.measure import load
from tests.support.engines import NGRAM
from tests.support.processes import kvfill

pytestmark = [pytest.mark.engine, pytest.mark.latest_only]

FLAGS = [
    *("--distributed-executor-backend", "tests.support.known_clock.Executor"),
    *("--enforce-eager", "--block-size", "32", "--repeats", "2", "--strategy", "random"),
]


def use_a_virtual_clock(settings):
    """Output processing takes a second by it, so no step can include any unnoticed."""
    from vllm.v1.engine.output_processor import OutputProcessor

    from kvfill.measure.engines.local import engine as in_process
    from tests.support.known_clock import Device, VirtualClock

    Device.clock = clock = VirtualClock()
    in_process.perf_counter = clock.now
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
    result, shown = bench(
        "--context", "64", "--batch", "1,64", "--stream-interval", "10", has_events=True
    )
    assert [point.batch for point in result.points] == [1, 64]
    for point in result.points:
        times = point.tpot_ms, point.tpot_ms_mean, point.step_ms_p99, point.device_step_ms
        assert times == pytest.approx([5] * 4)
        assert point.timed_steps == 2 * 26
    assert (result.warnings, result.provenance.async_scheduling) == ([], True)
    assert "device p50" in shown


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
    assert "15 users, at 5.00 ms and 3000 tokens/s on one device" in shown


def test_forced_acceptance_is_recognised(bench):
    forced = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 3}
    result, _ = bench(
        "--batch", "4", "--speculative-config", json.dumps(json.loads(NGRAM) | forced)
    )
    (point,) = result.points
    assert (point.acceptance_length, point.tpot_ms) == pytest.approx((3, 5 / 3))
    assert result.provenance.forced_acceptance_length == pytest.approx(3)
    assert result.warnings == ["vLLM forces an acceptance length of 3, whatever the cache holds."]
