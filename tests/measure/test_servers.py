"""`--url` against routers, slow admissions and several front ends."""

import itertools
import multiprocessing
import os
import random
import tracemalloc
from contextlib import contextmanager

import pytest

from kvfill import measure
from tests.support.scripted_server import Balancer, ScriptedServer, in_a_thread
from tests.support.virtual_clock import on_a_virtual_clock

pytestmark = pytest.mark.usefixtures("no_child")


def bench(*servers, **settings):
    url = servers[0].url if len(servers) == 1 else [server.url for server in servers]
    return measure.bench(
        measure.BenchConfig(url=url, **{"repeats": 1, "output_len": 16} | settings)
    )


def kinds_of(result):
    return [caveat.kind for caveat in result.caveats]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("kvfill.measure.engines.http.backend.PATIENCE_SECONDS", 0.3)
    monkeypatch.setattr("kvfill.measure.engines.http.probe.METRICS_LAG_SECONDS", 0)


@pytest.fixture
def on_the_clock(monkeypatch):
    """For a test of what the client concludes from times, which must not be the machine's."""

    @contextmanager
    def served(**settings):
        with on_a_virtual_clock(monkeypatch, server := ScriptedServer(**settings)):
            yield server

    return served


def in_turns(*order):
    indices = itertools.cycle(order)
    return lambda servers: servers[next(indices)]


@pytest.mark.parametrize("has_served", [0, 500])
@pytest.mark.parametrize(
    "order", [*range(6), (0, 1), (1, 0), (0, 0, 1), (1, 1, 1, 0), (0,) * 5 + (1,) * 5], ids=str
)
def test_a_balancer_that_spreads_the_metrics_too_is_taken_for_a_router(
    order, has_served, impatient
):
    # Each holds 7 requests of 1,024 tokens.
    servers = [ScriptedServer(counts=True, cache_blocks=480) for _ in range(2)]
    servers[1]._counters["generation_tokens_total"] = has_served
    choose = random.Random(order).choice if isinstance(order, int) else in_turns(*order)
    with in_a_thread(Balancer, servers=servers, choose=choose) as balancer:
        result = bench(balancer, batches=[14])
    assert ([point.batch for point in result.points], result.provenance.kv_cache_tokens) == (
        [14],
        None,
    )
    assert (kinds_of(result)[0], result.points[0].fill_ms) == ("router", None)


def test_one_server_is_believed_and_gives_its_own_step(on_the_clock):
    with on_the_clock(counts=True, cache_blocks=480, step_ms=5) as server:
        result = bench(server, batches=[7, 14], output_len=48)
    assert ([point.batch for point in result.points], result.skipped[0].largest_batch) == ([7], 7)
    assert {"router", "slow_front_end"}.isdisjoint(kinds_of(result))
    assert result.points[0].engine_step_ms == pytest.approx(5, rel=0.05)


def test_metrics_that_go_back_in_the_middle_of_a_sweep_end_it():
    with in_a_thread(counts=True) as server:

        def restart(progress):
            if progress.message.endswith("batch 2, run 1"):
                server._counters["generation_tokens_total"] = 0

        config = measure.BenchConfig(url=server.url, batches=[1, 2], repeats=1)
        with pytest.raises(measure.KVFillError, match="was restarted, or a router"):
            measure.bench(config, restart)


@pytest.mark.parametrize("room", [1500, 40])
def test_a_long_prefill_beside_a_short_one_is_no_limit(
    room, impatient, on_the_clock, tmp_path, monkeypatch
):
    monkeypatch.setattr("kvfill.measure.engines.http.backend.MAX_STREAMS", 2)
    (trace := tmp_path / "t.jsonl").write_text('{"input_length": 20}\n{"input_length": 600}\n')
    slow = {"prefill_ms_a_token": 2.5, "receipt": None, "max_model_len": 600 + room, "step_ms": 4}
    with on_the_clock(**slow) as server:
        settings = {"prompts": trace, "strategy": "prefill"}
        if room > 1000:
            assert [point.batch for point in bench(server, batches=[2], **settings).points] == [2]
            return
        result = bench(server, max_tpot_ms=1e6, **settings)
    (found,) = result.max_batch
    assert (found.batch, found.limited_by, found.batch_high) == (1, "what could be timed", None)
    assert "limit_not_shown" in kinds_of(result)


def test_a_limit_that_requests_wait_at_is_found(impatient, on_the_clock):
    with on_the_clock(max_num_seqs=5) as server:
        (skipped,) = bench(server, batches=[12]).skipped
    assert (skipped.largest_batch, "--max-num-seqs" in skipped.reason) == (5, True)


def serve(pipe):
    with in_a_thread(keeps_bodies=False, max_model_len=1 << 18) as server:
        pipe.send(server.url)
        pipe.recv()


def test_the_client_takes_about_the_bytes_of_the_bodies_and_refuses_too_many():
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.get_context("fork").Process(target=serve, args=(theirs,))
    server.start()
    try:
        sweep = {"url": ours.recv(), "contexts": [1 << 15], "repeats": 1}
        measure.bench(measure.BenchConfig(**sweep))  # for its imports
        tracemalloc.start()
        result = measure.bench(measure.BenchConfig(**sweep, batches=[48]))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert len(result.points) == 1
        assert peak / (48 << 15) < 2 * 3  # A token of this vocabulary is about 3 bytes of JSON.
        (skipped,) = measure.bench(measure.BenchConfig(**sweep, batches=[9000])).skipped
    finally:
        server.kill()
    assert (skipped.largest_batch, "prompt tokens that this client" in skipped.reason) == (8192, 1)


@pytest.mark.parametrize(("tokens_per_chunk", "asked"), [(1, [False]), (4, [False, True])])
def test_a_count_in_each_chunk_is_asked_for_only_where_it_is_needed(
    tokens_per_chunk, asked, on_the_clock
):
    with on_the_clock(tokens_per_chunk=tokens_per_chunk) as server:
        (point,) = bench(server, contexts=[100], output_len=64, repeats=2).points
    timed = [body for body in server.bodies if len(body["prompt"]) == 100]
    counts = [body["stream_options"]["continuous_usage_stats"] for body in timed]
    assert (sorted(set(counts)), counts.count(False) == 1) == (asked, tokens_per_chunk > 1)
    assert point.timed_steps >= 2 * 43


@pytest.mark.parametrize("given", [{}, {"temperature": 0.6, "top_k": 20}])
def test_a_request_names_only_the_sampling_that_was_given(given):
    with in_a_thread() as server:
        result = bench(server, **given)
    names = "temperature", "top_p", "top_k"
    assert {name: value for name, value in server.bodies[-1].items() if name in names} == given
    assert result.provenance.sampling.model_dump(exclude_none=True) == given


def test_front_ends_are_measured_together_and_missing_ranks_are_named():
    rank = {"counts": True, "fingerprint": "vllm-0.35.0-tp2-dp2-ep-1a2b3c4d"}
    with in_a_thread(**rank) as first, in_a_thread(**rank) as second:
        alone = bench(first, batches=[2])
        assert "Only 1 of this deployment's 2 data-parallel ranks" in " ".join(alone.warnings)
        both = bench(first, second, contexts=[50], batches=[6])
        second.max_model_len = 99
        with pytest.raises(measure.KVFillError, match="differ in their model or its length"):
            bench(first, second)
    assert {"missing_ranks", "router", "foreign_traffic"}.isdisjoint(kinds_of(both))
    assert (both.provenance.devices, both.provenance.data_parallel_size) == (4, 2)
    sent = [sum(len(body["prompt"]) == 50 for body in each.bodies) for each in (first, second)]
    assert sent[0] == sent[1] >= 3


@pytest.mark.parametrize(
    ("words", "cores", "batch", "count"),
    [
        ("", 64, 128, None),
        ("", 64, 320, 5),
        ("", 64, 4096, 8),
        ("", 9, 4096, 4),
        ("", 2, 4096, None),
        ("--api-server-count 1", 64, 4096, None),
        ("-asc 1", 64, 4096, None),
    ],
)
def test_a_server_of_ours_gets_front_ends_for_its_batch(
    words, cores, batch, count, tiny, monkeypatch
):
    from kvfill.measure.engines.flags import EngineFlags
    from kvfill.measure.engines.http import launch

    monkeypatch.setattr("os.environ", os.environ.copy())
    flags = EngineFlags(str(tiny("llama")), ["-dp", "2", *words.split()], can_serve=True)
    config = launch._checked_config(flags)
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(cores))
    added = launch._front_ends(flags, config, batch)
    assert added == (["--api-server-count", str(count)] if count else [])
    assert set(words.split()) <= set(flags.server_words)
