"""`kvfill bench --url` against `vllm serve`."""

import json
import os
import signal
from dataclasses import replace

import pytest

from kvfill import measure
from kvfill.errors import KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.engines import warm_up
from kvfill.measure.engines.caveats import Announcer
from kvfill.measure.engines.http import backend
from kvfill.measure.engines.http.client import Client
from kvfill.measure.progress import ignore
from kvfill.measure.results.timer import time_run
from kvfill.measure.sweep.job import run_bench
from tests.support.engines import NGRAM
from tests.support.servers import serving

pytestmark = pytest.mark.engine

# Each rank has 47 blocks of 32 tokens to give out.
SMALL = ["--num-gpu-blocks-override", "48", "--max-model-len", "1024", "--max-num-seqs", "6"]


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    """A server does not say that it is on a CPU, which needs none."""
    monkeypatch.setattr(warm_up, "WARM_UP_SECONDS", 0)
    monkeypatch.setattr(warm_up, "TIMED_SECONDS", 0)


def bench(server, on_progress=ignore, **settings):
    config = measure.BenchConfig(url=server.url, **{"output_len": 16, "repeats": 1} | settings)
    return run_bench(config, on_progress)


def warnings_with(words, result):
    return [warning for warning in result.warnings if words in warning]


class TestDataParallel:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny, tmp_path_factory):
        flags = [*SMALL, "--data-parallel-size", "2", "--api-server-count", "1"]
        folder = tmp_path_factory.mktemp("server")
        with serving(tiny("llama"), {"strategy": "random"}, folder, *flags) as server:
            yield server

    @pytest.mark.both_engines
    @pytest.mark.slow
    def test_both_ranks_decode_with_no_prefill(self, server):
        before = server.metrics()
        result = bench(server, contexts=[100], batches=[3, 4])
        counted = server.metrics() - before
        assert counted["tokens_filled"] == counted["prompt_tokens"] - counted["request_success"]
        for point in result.points:
            assert (point.fidelity, point.prefilled_tokens, point.preemptions) == (
                "synthetic",
                0,
                0,
            )
            assert point.tokens_per_s_per_device == point.tokens_per_s / 2
            assert (point.fill_ms > 0, point.engine_step_ms > 0) == (True, True)
        assert [point.batch for point in result.points] == [3, 4]
        # Each rank's two requests hold four blocks or more, unless they ended before it was asked.
        usage = result.points[1].cache_usage
        assert usage in (None, *(pytest.approx(blocks / 2 / 47) for blocks in range(16, 95)))
        assert warnings_with("between the ranks", result) == [
            "At context 100, batch 3, there is an imbalance between the ranks, which served 2, 1 "
            "requests."
        ]
        assert warnings_with("foreign", result) == []
        described = result.provenance
        assert (described.devices, described.data_parallel_size) == (2, 2)
        assert (described.kv_cache_tokens, described.max_model_len) == (48 * 32, 1024)
        assert (described.model, described.strategy) == (server.model, {"name": "random"})

    def test_the_search_finds_the_caches_limit_and_the_schedulers(self, server, monkeypatch):
        monkeypatch.setattr(backend, "PATIENCE_SECONDS", 1)
        result = bench(server, contexts=[40, 290], batches=[2], max_tpot_ms=1e6)
        short, long = result.max_batch
        assert (short.batch, long.batch, long.limited_by) == (12, 8, "the KV cache")
        assert {point.preemptions for point in result.points} == {0}

    def test_preemptions_are_reported(self, server):
        client = backend.Server(
            [Client(server.url, None, 60)], None, Announcer(WarningCollector(), ignore), {}
        )
        client.limits = replace(client.limits, num_blocks=None)
        run = client.run([[5] * 330] * 8, 80)  # Four requests outgrow a rank after 22 tokens.
        assert run.prefilled_tokens > 330 * run.preemptions >= 330 * 2  # Each is recomputed.
        assert 1 <= time_run(run).num_steps <= 22

    def test_foreign_traffic_is_reported(self, server):
        with server.open(
            "/v1/completions", {"prompt": [5, 6], "max_tokens": 1000, "stream": True}
        ) as other:
            other.readline()
            result = bench(server, contexts=[40], batches=[2])
        server.metrics()
        assert len(warnings_with("foreign traffic", result)) == 1

    def test_the_server_tokenizes_a_data_set(self, server, tmp_path):
        chat = {"messages": [{"role": "user", "content": "w9 " * 58}]}
        lines = map(json.dumps, [{"prompt": "w8 " * 39}, chat])
        (tmp_path / "p.jsonl").write_text("\n".join(lines))
        (point,) = bench(server, prompts=tmp_path / "p.jsonl", batches=[2]).points
        assert (point.mix, point.context) == ("p.jsonl", 50)  # of 40 tokens and 60

    def test_a_server_that_dies_leaves_the_finished_points(self, server):
        results = []

        def kill_it(progress):
            results.append(progress.result)
            if progress.message == "context 40, batch 4, run 1":
                os.killpg(server.process.pid, signal.SIGKILL)

        with pytest.raises(KVFillError, match=r"cannot reach|may have died"):
            bench(server, kill_it, contexts=[40], batches=[2, 4])
        assert [point.batch for point in results[-2].points] == [2]


class TestNoConnector:
    @pytest.fixture(scope="class")
    @classmethod
    def server(cls, tiny, tmp_path_factory):
        flags = ["--speculative-config", NGRAM, "--max-num-batched-tokens", "64"]
        flags += ["--max-num-seqs", "8", "--stream-interval", "6"]
        with serving(tiny("llama"), None, tmp_path_factory.mktemp("server"), *flags) as server:
            yield server

    def test_it_is_refused_with_the_line_to_add(self, server):
        with pytest.raises(KVFillError, match=r"--kv-transfer-config '.*KVFillConnector.*'$"):
            bench(server)

    def test_a_real_prefill_with_drafts_in_large_chunks_is_counted_in_steps(self, server):
        seen = []
        result = bench(
            server,
            lambda progress: seen.append(progress.total and server.metrics()),
            **{"strategy": "prefill", "contexts": [500], "batches": [3], "output_len": 200},
            temperature=0,
        )
        (point,) = result.points
        assert (point.fidelity, point.prefilled_tokens) == (None, 3 * 499)
        counted = seen[-1] - seen[-3]
        tokens_a_step = counted["generation_tokens"] / counted["inter_token_latency_seconds_count"]
        assert point.acceptance_length == pytest.approx(tokens_a_step, rel=0.25)
        assert 0 < point.accepted_tokens <= point.drafted_tokens
        assert result.provenance.num_speculative_tokens == 3
        assert len(warnings_with("percentiles are", result)) == 1
