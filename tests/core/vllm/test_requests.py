"""What the scheduler half decides, counts and reports."""

import pytest
import torch
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from vllm import PoolingParams
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.multimodal.inputs import MultiModalFeatureSpec, PlaceholderRange

from benchmarks.measuring import calls_in
from kvfill.core.vllm.connector import KVFillConnector
from kvfill.plugins import inputs
from tests.support import groups as kv
from tests.support.rig import Rig, make_config, model_config
from tests.support.tokens import prompt_of


def held_requests(rig):
    return rig.scheduler.connector._scheduler.requests


def test_the_receipt_and_the_metrics_say_what_was_filled():
    rig = Rig(extra={"strategy": "random"})
    request = rig.add(48)
    rig.run()
    assert rig.receipts[request.request_id] == {
        "strategy": "random",
        "tokens_filled": 47,
        "fidelity": "synthetic",
        "tokens_computed": 0,
        "refills": 0,
        "recomputes": 0,
        "not_filled": None,
        "uncached_prompt_tokens": 1,
        "error": None,
    }
    assert rig.metrics.pop("fill_seconds") > 0
    assert rig.metrics == {
        "requests_filled:synthetic": 1,
        "tokens_filled": 47,
        "bytes_written": 3 * 2 * 1024,
    }
    assert not held_requests(rig)


def test_metrics_reach_prometheus_and_the_log_line():
    from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging

    rig = Rig()
    rig.add(48)
    rig.add(20, sampling={"prompt_logprobs": 1})
    rig.run()
    registry = CollectorRegistry()
    types = {Counter: lambda **kw: Counter(registry=registry, **kw), Gauge: None, Histogram: None}
    metrics = rig.worker.build_prom_metrics(rig.config, types, ["engine"], {0: ["0"]})
    logged, lines = KVConnectorLogging(rig.config.kv_transfer_config), []
    for _ in range(2):
        metrics.observe(rig.metrics)
        logged.observe(rig.metrics)
    value = registry.get_sample_value
    assert value("vllm:kvfill_tokens_filled_total", {"engine": "0"}) == 94
    labels = {"engine": "0", "reason": "prompt_logprobs"}
    assert value("vllm:kvfill_requests_not_filled_total", labels) == 2
    logged.log(lambda text, *args: lines.append(text % args))
    assert "tokens_filled=94" in lines[0]


@pytest.mark.parametrize("prompt", [1, 40])
def test_a_preempted_request_can_be_filled_again(prompt):
    rig = Rig(extra={"on_preempt": "refill"})
    request = rig.add(prompt, max_tokens=60)
    for _ in range(50):
        rig.step()
    rig.preempt_all()
    rig.poison()
    assert rig.step().num_scheduled_tokens == {request.request_id: 1}
    rig.assert_wrote({0: rig.table(request)[: -(-(prompt + 49) // 16)]})
    rig.run()
    receipt = rig.receipts[request.request_id]
    assert (receipt["refills"], receipt["tokens_filled"]) == (1, prompt - 1 + prompt + 49)
    assert rig.metrics["refills"] == 1
    assert "recomputes" not in rig.metrics


@pytest.mark.parametrize("prompt", [1, 40])
def test_a_preempted_request_is_left_to_the_engine(prompt):
    rig = Rig()
    request = rig.add(prompt, max_tokens=60)
    for _ in range(50):
        rig.step()
    rig.preempt_all()
    rig.poison()
    assert rig.step().num_scheduled_tokens == {request.request_id: prompt + 50}
    rig.assert_wrote({})
    rig.run()
    assert rig.receipts[request.request_id]["tokens_computed"] == prompt + 49
    assert rig.metrics["recomputes"] == 1
    assert "refills" not in rig.metrics


def test_a_request_that_waits_for_room_is_counted_and_hashed_once(monkeypatch):
    hashed = []
    real_key_of_long = inputs.key_of_long
    monkeypatch.setattr(
        inputs, "key_of_long", lambda data: hashed.append(len(data)) or real_key_of_long(data)
    )
    rig = Rig(extra={"strategy": "random", "on_preempt": "refill"}, num_blocks=12)
    requests = [rig.add(75, max_tokens=30) for _ in range(3)]
    rig.run()
    assert sum(request.num_preemptions for request in requests) == rig.metrics["refills"] > 0
    assert rig.metrics["requests_filled:synthetic"] == hashed.count(75 * 4) == 3


IMAGE = MultiModalFeatureSpec(
    data=None, modality="image", identifier="x", mm_position=PlaceholderRange(offset=2, length=4)
)


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("prompt_logprobs", {"sampling": {"prompt_logprobs": 1}}),
        ("skips_cache", {"sampling": {"skip_reading_prefix_cache": True}}),
        ("pooling", {"sampling_params": None, "pooling_params": PoolingParams(task="embed")}),
        ("prompt_embeds", {"prompt": None, "prompt_embeds": torch.zeros(40, 128)}),
        ("multimodal", {"mm_features": [IMAGE]}),
        ("streaming_input", {"resumable": True}),
    ],
)
def test_a_request_that_cannot_be_filled_is_counted_and_warned_of_once(reason, fields, log):
    rig = Rig()
    # The rig's model is text-only, so it has set no room aside for an encoder.
    rig.scheduler.max_num_encoder_input_tokens = 100
    cache = rig.scheduler.encoder_cache_manager
    cache.cache_size = cache.num_free_slots = cache.num_freeable_slots = 100
    requests = [rig.add(**{"prompt": 40} | fields) for _ in range(2)]
    assert rig.start_step().num_scheduled_tokens == {each.request_id: 40 for each in requests}
    rig.assert_wrote({})
    connector = rig.scheduler.connector
    counted = connector.get_kv_connector_stats().data
    assert counted == {f"requests_not_filled:{reason}": 2, "tokens_computed": 78}
    assert sum("runs a real prefill" in line and reason in line for line in log) == 1
    assert (
        connector.request_finished_all_groups(requests[0], ())[1]["kvfill"]["not_filled"] == reason
    )


def test_a_strategy_may_supply_part_of_a_prompt():
    rig = Rig(extra={"strategy": "tests.support.plugins:Half"})
    request = rig.add(101)
    assert rig.step().num_scheduled_tokens == {request.request_id: 51}
    assert rig.metrics["bytes_written"] == 4 * 2 * 1024
    assert (rig.metrics["tokens_filled"], rig.metrics["tokens_computed"]) == (50, 50)


def test_a_strategy_that_fails_on_a_request_does_not_take_the_scheduler_down(log):
    rig = Rig(extra={"strategy": "tests.support.plugins:Moody"})
    bad, good = rig.add(40), rig.add(41)
    rig.run()
    assert rig.receipts[bad.request_id]["not_filled"] == "strategy_error"
    assert rig.receipts[good.request_id]["tokens_filled"] == 40
    assert any("'moody', in offer(): ZeroDivisionError" in line for line in log)


@pytest.mark.parametrize(
    "sent",
    [
        {"do_remote_prefill": 1},
        [1],
        "x",
    ],
)
def test_what_a_client_sends_changes_nothing(sent):
    rig = Rig()
    request = rig.add(48, sampling={"extra_args": {"kv_transfer_params": sent}})
    rig.run()
    receipt = rig.receipts[request.request_id]
    assert (receipt["strategy"], receipt["tokens_filled"]) == ("constant", 47)


@pytest.mark.parametrize("num_blocks", range(8, 14))
def test_a_state_load_on_a_block_boundary_cannot_exhaust_the_pool(num_blocks):
    groups = [kv.attention(), kv.mamba(aligned=True)]
    rig = Rig(groups, prefix_caching=True, num_blocks=num_blocks)
    rig.add(20)
    rig.add(33)
    rig.run()
    assert rig.metrics["requests_filled:synthetic"] == 2


def test_an_aborted_request_leaves_nothing_behind():
    rig = Rig(num_blocks=8)
    running, waiting = rig.add(100), rig.add(100)
    rig.step()
    rig.abort(waiting)
    rig.abort(running)
    assert not held_requests(rig)


def test_start_up_warns_of_meaningless_output_and_of_prefix_caching(log):
    Rig()
    assert sum("OUTPUTS ARE NOT MEANINGFUL" in line for line in log) == 1
    assert not any("prefix caching" in line for line in log)
    Rig(prefix_caching=True)
    assert sum("Equal prompts will share blocks" in line for line in log) == 1


@pytest.mark.parametrize("ours_first", [True, False])
def test_inside_a_multi_connector_it_fills_only_when_chosen(ours_first):
    children = [
        {"kv_connector": "KVFillConnector", "kv_role": "kv_both"},
        {
            "kv_connector": "DecodeBenchConnector",
            "kv_role": "kv_both",
            "kv_connector_extra_config": {"fill_mean": 2.0},
        },
    ]
    extra = {"connectors": children if ours_first else children[::-1]}
    rig = Rig([kv.attention(), kv.window()], extra, connector="MultiConnector")
    request = rig.add(48)
    rig.step()
    assert (rig.pages(request, 3) == torch.tensor(0.015 if ours_first else 2).bfloat16()).all()
    ours = rig.scheduler.connector._connectors[0 if ours_first else 1]
    empty = rig.scheduler.kv_cache_manager.empty_kv_cache_blocks
    ours.update_state_after_alloc(request, empty, 0)
    rig.run()
    receipt = rig.receipts[request.request_id]
    assert receipt["not_filled"] == (None if ours_first else "supplied_elsewhere")
    assert ("bytes_written" in rig.metrics) == ours_first
    assert not ours._scheduler.requests


def test_a_connector_that_was_not_chosen_may_get_empty_block_lists():
    rig = Rig([kv.attention(), kv.window()])
    connector, request = rig.scheduler.connector, rig.request(48)
    assert connector.get_num_new_matched_tokens(request, 0) == (47, False)
    assert connector.get_num_new_matched_tokens(request, 16) == (31, False)
    empty = rig.scheduler.kv_cache_manager.empty_kv_cache_blocks
    connector.update_state_after_alloc(request, empty, 0)
    rig.step()
    rig.assert_wrote({})


def test_it_fills_under_async_scheduling():
    rig = Rig(async_scheduling=True)
    first = rig.add(48)
    in_flight = rig.start_step()
    rig.poison()
    second = rig.add(33)
    behind = rig.start_step()
    assert behind.num_scheduled_tokens == {first.request_id: 1, second.request_id: 1}
    rig.assert_wrote({0: rig.table(second)[:2]})
    rig.finish_step(in_flight)
    rig.finish_step(behind)
    rig.run()
    assert rig.metrics["tokens_filled"] == 47 + 32


@pytest.mark.parametrize("strategy", ["constant", "random"])
def test_torch_calls_do_not_grow_with_requests_and_an_idle_step_makes_none(strategy):
    def calls_for(requests):
        rig = Rig([kv.attention(), kv.mamba()], {"strategy": strategy}, num_blocks=2048)
        for _ in range(requests):
            rig.add(40)
        counts = [calls_in(rig.step), calls_in(rig.step)]
        assert rig.worker._worker._filler.writer.launches == 1
        return counts

    filling, idle = calls_for(1)
    assert calls_for(256) == [filling, idle]
    assert idle == 0 < filling


@pytest.mark.parametrize("name", ["KVFillConnector", "DecodeBenchConnector"])
def test_it_is_found_through_its_module_path(name):
    rig = Rig(connector=name, module="kvfill")
    request = rig.add(prompt_of(20))
    rig.run()
    assert rig.receipts[request.request_id]["tokens_filled"] == 19


def test_a_bad_config_stops_the_start_as_early_as_vllm_allows():
    from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorBase_V1

    start = make_config if hasattr(KVConnectorBase_V1, "kv_cache_access") else Rig
    with pytest.raises(ValueError, match="unknown key 'fill_maen'"):
        start(extra={"fill_maen": 1})


@pytest.mark.parametrize(
    ("changes", "load_format", "cause"),
    [
        ({"num_experts": 8}, "auto", "the routing to experts"),
        ({"index_topk": 2048}, "auto", "the tokens that sparse attention reads"),
        ({"num_experts": 8}, "dummy", None),
        ({}, "auto", None),
    ],
)
def test_a_synthetic_fill_names_the_way_to_real_kv_where_values_matter(
    changes, load_format, cause, log, monkeypatch
):
    model = model_config()
    monkeypatch.setattr(type(model), "is_moe", "num_experts" in changes)
    monkeypatch.setattr(
        model.hf_text_config, "index_topk", changes.get("index_topk"), raising=False
    )
    rig = Rig(extra={"strategy": "constant"}, with_worker=False)
    rig.config.load_config.load_format = load_format
    log.clear()
    KVFillConnector(rig.config, KVConnectorRole.SCHEDULER, rig.kv_cache_config)
    advice = [line for line in log if '"strategy": "real"' in line]
    assert [cause in line for line in advice] == [True] * bool(cause)
