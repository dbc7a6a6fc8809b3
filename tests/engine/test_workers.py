"""What kvfill puts into real workers to see what a GPU's defaults hide."""

import os
import time

import pytest

from kvfill.measure.results.timer import time_run
from tests.support.engines import flags_for
from tests.support.processes import in_process
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine

FORWARD_MS = 30


class HostEvent:
    """A CPU has done its work when a call returns, so its events are times on the host."""

    def __init__(self, device, enable_timing):
        pass

    def record(self):
        self._at = time.perf_counter()

    def synchronize(self):
        pass

    def elapsed_time(self, end):
        return (end._at - self._at) * 1000


def time_as_a_gpu(worker):
    from types import SimpleNamespace

    import torch

    from kvfill.measure.engines.local import step_timer

    if worker.device.type == "cpu":
        step_timer.torch = SimpleNamespace(Event=HostEvent)
        worker.device = torch.device("cuda")  # only for us: this is vLLM's wrapper of the worker
    for owner, name in (
        (worker.model_runner, "execute_model"),
        (worker.model_runner, "sample_tokens"),
    ):
        setattr(owner, name, slowed(getattr(owner, name)))


def slowed(method):
    return lambda *args, **kwargs: time.sleep(FORWARD_MS / 1000) or method(*args, **kwargs)


def timed_runs(model, flags):
    from tests.support.driver import started

    with started(model, flags) as engine:
        engine.on_workers(time_as_a_gpu)
        return [engine.run("random", [prompt_of(20)], 6) for _ in range(2)]


@pytest.mark.parametrize("ranks", [pytest.param("1", marks=pytest.mark.both_engines), "2"])
def test_events_enclose_each_forward_pass_and_its_sampling(ranks, tiny):
    for run in in_process(timed_runs, tiny("llama"), flags_for("llama", "-tp", ranks)):
        assert len(run.device_steps) == 6
        assert min(step.step_ms for step in run.device_steps) > 2 * FORWARD_MS
        assert sum(step.step_ms for step in run.device_steps) < 1000 * run.timeline.time.max()
        assert time_run(run).device_step_ms is not None


def probed(model, flags):
    from kvfill.measure.comparison.probes import run_probed
    from tests.support.driver import started

    del os.environ["TORCHDYNAMO_DISABLE"]
    with started(model, flags) as driver:
        driver.run("random", [prompt_of(20)])
        return run_probed(driver._engine, [prompt_of(20, seed) for seed in range(3)], 8)[1:]


@pytest.mark.very_slow
def test_a_compiled_models_experts_are_counted_as_an_eager_ones(tiny):
    compiled = "--no-enforce-eager", "-cc.mode=2", "-cc.backend=eager"
    ours, eager = (in_process(probed, tiny("moe"), flags_for("moe", *f)) for f in (compiled, ()))
    assert ours == eager
    assert 2 < ours[1] <= 6
