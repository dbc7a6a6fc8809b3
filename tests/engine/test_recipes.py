"""The flags, models and settings that deployments really have, on a real engine."""

import ctypes
import json
import os
import re
import subprocess
from functools import partial

import pytest

from kvfill.measure import load
from kvfill.measure.engines import flags
from tests.support.engines import flags_for
from tests.support.processes import ROOT, kvfill
from tests.support.sampling import OF_THE_MODEL, note_sampling, noted_sampling, with_own_sampling

pytestmark = pytest.mark.engine

AUTO = ["--strategy", json.dumps({"name": "auto", "passages": 2, "passage_tokens": 40})]
CAPABILITY_VERSION, CAP_DAC_OVERRIDE = 0x20080522, 1


@pytest.fixture
def bench(tmp_path):
    """With a cache of starters of its own."""

    def bench(model, *words, before=()):
        sweep = "--context", 200, "--batch", 3, "--repeats", 1, "--output-len", 6
        done = kvfill(
            *("bench", model, *sweep, *flags_for("llama", *words), "--json", tmp_path / "r.json"),
            before=partial(with_cache, tmp_path / "cache", *before),
        )
        assert done.code == 0, done.err
        return " ".join(done.err.split()), load(tmp_path / "r.json")

    return bench


def with_cache(folder, then=None, *arguments):
    os.environ["KVFILL_CACHE"] = str(folder)
    if then:
        then(*arguments)


def note_role_and_layout(file):
    from vllm.v1.core.sched.scheduler import Scheduler

    add = Scheduler.add_request

    def noting(scheduler, request):
        role = scheduler.vllm_config.kv_transfer_config.kv_role
        file.write_text(f"{role} {scheduler.kv_cache_config.kv_cache_layout}")
        add(scheduler, request)

    Scheduler.add_request = noting


def wrap_as_hisparse_does():
    """In a `MultiConnector`, once the flags are read. Its own connectors need a sparse model."""
    from vllm.config import VllmConfig

    def wrap(config):
        if (transfer := config.kv_transfer_config) and transfer.kv_connector != "MultiConnector":
            ours = {name: value for name, value in vars(transfer).items() if name != "engine_id"}
            transfer.kv_connector, transfer.kv_connector_module_path = "MultiConnector", None
            transfer.kv_connector_extra_config = {"connectors": [ours]}

    VllmConfig._post_init_kv_transfer_config = wrap


@pytest.mark.both_engines
def test_a_connector_that_vllm_wraps_is_still_found(bench, tiny):
    _, result = bench(tiny("llama"), "--explain", before=[wrap_as_hisparse_does])
    (point,) = result.points
    assert (point.fidelity, point.prefilled_tokens, point.fill_ms > 0) == ("synthetic", 0, True)
    assert point.explanation.peak_gb_per_s


def test_a_decode_pools_recipe_runs_as_it_is(bench, tiny, tmp_path):
    recipe = "--config", ROOT / "tests/data/decode.yaml"
    said, result = bench(tiny("llama"), *recipe, before=[note_role_and_layout, tmp_path / "log"])
    assert (tmp_path / "log").read_text() == "kv_consumer LBHNC"
    assert "The connector NixlConnector is replaced" in said
    assert [(p.fidelity, p.prefilled_tokens) for p in result.points] == [("synthetic", 0)]
    assert (result.provenance.strategy["name"], result.provenance.max_model_len) == ("random", 2048)


def test_ranks_with_redundant_experts_and_microbatches_are_recorded_on_one(tiny, tmp_path):
    done = kvfill(
        *("record", tiny("moe"), "--out", tmp_path, "--count", 1, "--context", 40),
        *flags_for("moe", "-dp", 2, "--enable-expert-parallel", "--ubatch-size", 2),
        *("--enable-eplb", "--eplb-config", json.dumps({"num_redundant_experts": 2})),
    )
    assert (done.code, "Recorded 1 prompt" in done.out) == (0, True), done.err


def note_simulated_routes(file):
    """It also gives them the type that the CPU's kernel needs, and a GPU's does not."""
    from vllm.model_executor.layers.fused_moe.router.routing_simulator_router import (
        RoutingSimulatorRouter,
    )

    flags.can_simulate_routing = lambda: True
    compute = RoutingSimulatorRouter._compute_routing

    def noting(*args, **kwargs):
        weights, experts = compute(*args, **kwargs)
        with file.open("a") as log:
            print(*experts.flatten().tolist(), file=log)
        return weights, experts.int() if experts.is_cpu else experts

    RoutingSimulatorRouter._compute_routing = noting


def test_dummy_experts_are_routed_to_evenly(bench, tiny, tmp_path):
    routes = tmp_path / "routes"
    said, result = bench(
        tiny("moe"), "--load-format", "dummy", before=[note_simulated_routes, routes]
    )
    assert result.provenance.forced_routing == "uniform_random"
    assert len(set(routes.read_text().split())) == 16
    assert "route tokens to the experts evenly" in said
    assert "even_routing" in [caveat.kind for caveat in result.caveats]


def fail_to_fit():
    from kvfill.core.vllm import recording_worker

    def failing(*args):
        raise NotImplementedError("no such kernel")

    recording_worker.fit_rules = failing


@pytest.mark.parametrize("command", ["bench", "compare"])
def test_where_real_kv_cannot_be_made_a_command_stops_and_names_the_way_on(command, tiny, tmp_path):
    done = kvfill(
        *(command, tiny("moe"), *AUTO, *flags_for("moe"), "--json", tmp_path / "r.json"),
        before=partial(with_cache, tmp_path / "cache", fail_to_fit),
    )
    assert (done.code, (tmp_path / "r.json").exists()) == (1, False)
    assert re.search("real KV could not be made: .*no such kernel.*--strategy random", done.err)


def note_requests(log):
    from vllm.v1.core.sched.scheduler import Scheduler

    add = Scheduler.add_request

    def noting(scheduler, request):
        note_sampling(log, request.prompt_token_ids, request.sampling_params)
        add(scheduler, request)

    Scheduler.add_request = noting


def obey_permissions(cache, log):
    """Even as root, by giving up its right to write anywhere."""
    libc = ctypes.CDLL(None)
    header, sets = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0), (ctypes.c_uint32 * 6)()
    assert libc.capget(header, sets) == 0
    sets[0] &= ~(1 << CAP_DAC_OVERRIDE)
    assert libc.capset(header, sets) == 0
    with pytest.raises(PermissionError):
        (cache / "starters/new").touch()
    note_requests(log)


@pytest.fixture(scope="module")
def sampled_moe(tiny, tmp_path_factory):
    return with_own_sampling(tiny("moe"), tmp_path_factory.mktemp("models") / "moe")


def test_the_engine_samples_as_the_model_says_and_records_greedily(bench, sampled_moe, tmp_path):
    log = tmp_path / "log"
    _, result = bench(sampled_moe, *AUTO, before=[note_requests, log])
    assert noted_sampling(log, lambda prompt, output: prompt == 200) == [OF_THE_MODEL]
    assert result.provenance.sampling.model_dump().items() <= OF_THE_MODEL.items()
    (of_recording,) = noted_sampling(log, lambda prompt, output: output == 1)
    assert (of_recording["temperature"], of_recording["repetition_penalty"]) == (0, 1)


def test_a_starter_in_a_read_only_cache_is_used_and_flags_override_the_sampling(
    bench, sampled_moe, tmp_path
):
    cache, log = tmp_path / "cache", tmp_path / "log"
    assert "Making real KV" in bench(sampled_moe, *AUTO)[0]
    subprocess.run(["chmod", "-R", "a-w", cache], check=True)
    try:
        said, result = bench(
            sampled_moe, *AUTO, "--top-p", 0.5, before=[obey_permissions, cache, log]
        )
    finally:
        subprocess.run(["chmod", "-R", "u+w", cache], check=True)
    assert ("Making real KV" in said, result.points[0].fidelity) == (False, "stitched")
    assert noted_sampling(log, lambda prompt, _: prompt == 200) == [OF_THE_MODEL | {"top_p": 0.5}]
    assert result.provenance.sampling.top_p == 0.5
