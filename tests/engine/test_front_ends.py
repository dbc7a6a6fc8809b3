"""`kvfill bench --url` against vLLM's own front ends and engine core, on a known clock."""

import pytest

from kvfill import measure
from kvfill.measure.engines import warm_up
from kvfill.measure.progress import ignore
from tests.support import slow_front_end
from tests.support.engines import NGRAM
from tests.support.sampling import OF_THE_MODEL, noted_sampling, with_own_sampling
from tests.support.servers import serving

pytestmark = [pytest.mark.engine, pytest.mark.latest_only, pytest.mark.usefixtures("no_child")]

STEP_MS, CONTEXT = 30, 100


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr(warm_up, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(warm_up, "TIMED_SECONDS", 0)


def on_the_clock(model, folder, *flags, **environment):
    from tests.support.known_clock import flags_with

    device = flags_with(step_ms=STEP_MS, sampling_log=str(folder / "sampling"))
    return serving(model, {"strategy": "random"}, folder, *device, *flags, **environment)


def bench(server, on_progress=ignore, **settings):
    defaults = {"contexts": [CONTEXT], "batches": [4], "output_len": 8, "repeats": 1}
    return measure.bench(measure.BenchConfig(url=server.url, **defaults | settings), on_progress)


class TestPython:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny, tmp_path_factory):
        folder = tmp_path_factory.mktemp("server")
        model = with_own_sampling(tiny("llama"), folder / "model")
        flags = "--middleware", f"{slow_front_end.__name__}.Middleware"
        (folder / "delay").write_text("0")
        environment = {slow_front_end.FILE_VARIABLE: str(folder / "delay")}
        # A front end falls behind only with a larger batch than this, which is 128 by default.
        environment["VLLM_V1_OUTPUT_PROC_CHUNK_SIZE"] = "1"
        with on_the_clock(model, folder, *flags, **environment) as server:
            yield server

    def test_a_front_end_that_lags_is_named_beside_the_engines_own_step(self, server):
        def slow_down(progress):
            if progress.message.endswith("run 1"):
                server.log.with_name("delay").write_text("0.05")

        try:
            result = bench(server, slow_down, output_len=32)
        finally:
            server.log.with_name("delay").write_text("0")
        (point,) = result.points
        assert point.tpot_ms_mean > 2 * STEP_MS
        assert STEP_MS / 2 < point.engine_step_ms < point.tpot_ms_mean
        (message,) = [each.message for each in result.caveats if each.kind == "slow_front_end"]
        assert "Raise --api-server-count" in message

    @pytest.mark.parametrize("given", [{}, {"temperature": 0.9, "top_k": 0}])
    def test_the_engine_gets_the_models_own_sampling_but_for_what_is_given(self, given, server):
        log = server.log.with_name("sampling")
        log.write_text("")
        bench(server, **given)
        assert noted_sampling(log, lambda prompt, _: prompt == CONTEXT) == [OF_THE_MODEL | given]


def test_a_fresh_rust_front_end_shows_its_speculation_and_no_fill_time(tiny, tmp_path):
    flags = "--speculative-config", NGRAM
    with on_the_clock(tiny("llama"), tmp_path, *flags, VLLM_USE_RUST_FRONTEND="1") as server:
        result = bench(server, output_len=48)
    (point,) = result.points
    assert (result.provenance.num_speculative_tokens, point.acceptance_length) == (3, 3)
    assert (point.fidelity, point.fill_ms) == ("synthetic", None)
