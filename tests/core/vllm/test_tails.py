"""`uncached_prompt_tokens`, on vLLM's own scheduler."""

import pytest

from tests.support import groups as kv
from tests.support.rig import Rig
from tests.support.tokens import prompt_of

PROMPT = prompt_of(200)


def add(rig, prompt=PROMPT, **params):
    return rig.add(prompt, sampling={"extra_args": {"kv_transfer_params": {"kvfill": params}}})


def computed(rig, request):
    """What the scheduler gives the engine for it, over the steps until its first token."""
    tokens = 0
    while not request.num_output_tokens:
        output = rig.start_step()
        tokens += output.num_scheduled_tokens[request.request_id]
        rig.finish_step(output)
    rig.run()
    return tokens


@pytest.mark.parametrize("prefix_caching", [False, True])
@pytest.mark.parametrize("is_hybrid", [False, True])
@pytest.mark.parametrize("strategy", ["constant", "random", "none"])
def test_the_engine_computes_the_tail_every_time(strategy, is_hybrid, prefix_caching, log):
    groups = [kv.attention(), *[kv.mamba(aligned=prefix_caching)] * is_hybrid]
    extra = {"strategy": strategy, "uncached_prompt_tokens": 50}
    rig = Rig(groups, extra, prefix_caching=prefix_caching)
    first, shorter = add(rig), PROMPT[:150]
    assert computed(rig, first) == 50
    receipt = rig.receipts[first.request_id]
    assert (receipt["tokens_filled"], receipt["tokens_computed"]) == (150, 49)
    assert [computed(rig, add(rig, prompt)) for prompt in (PROMPT, shorter)] == [50, 50]
    assert computed(rig, add(rig, prompt_of(99, 1), uncached_prompt_tokens=7)) == 7
    assert not [line for line in log if "only in part" in line]


def test_only_the_blocks_before_the_tail_are_written():
    rig = Rig()
    request = add(rig, uncached_prompt_tokens=200 - 2 * rig.groups[0].block_size)
    rig.start_step()
    rig.assert_wrote({0: rig.table(request)[:2]})


def test_a_strategy_sees_a_prompt_that_ends_where_the_tail_begins(monkeypatch):
    rig, seen = Rig(), []
    strategy = type(rig.scheduler.connector._config.strategy)
    offer = strategy.offer
    monkeypatch.setattr(
        strategy, "offer", lambda self, asked: seen.append(asked) or offer(self, asked)
    )
    add(rig, uncached_prompt_tokens=50)
    assert [(list(each.prompt), each.fillable) for each in seen] == [(PROMPT[:151], 150)]


def test_a_request_that_is_computed_whole_reads_no_filled_block():
    rig = Rig(prefix_caching=True)
    assert computed(rig, add(rig)) == 1
    whole = add(rig, uncached_prompt_tokens=10**9)
    assert computed(rig, whole) == 200
    assert rig.receipts[whole.request_id]["not_filled"] == "all_uncached"
    assert computed(rig, add(rig, uncached_prompt_tokens=200)) < 50  # Real blocks are shared.


@pytest.mark.parametrize("value", [0, -5, 2.5, "8", True, [8], {"a": "b" * 9999}])
@pytest.mark.parametrize("key", ["uncached_prompt_tokens", "uncached_tokens"])
def test_a_bad_value_is_named_in_its_receipt_and_harms_no_other_request(key, value):
    rig = Rig(with_worker=True)
    bad = add(rig, **{key: value})
    assert (computed(rig, bad), computed(rig, add(rig))) == (200, 1)
    receipt = rig.receipts[bad.request_id]
    assert (receipt["not_filled"], key in receipt["error"]) == ("invalid_params", True)
    assert len(receipt["error"]) < 500


def test_a_receipt_that_a_proxy_passes_on_is_no_request_for_a_tail():
    rig = Rig()
    first = add(rig, uncached_prompt_tokens=50)
    rig.run()
    assert computed(rig, add(rig, **rig.receipts[first.request_id])) == 1


def test_the_built_in_connectors_name_and_config_run_as_they_are():
    extra = {"uncached_prompt_tokens": 32, "fill_mean": 0.5}
    rig = Rig(extra=extra, connector="PrefillBenchConnector", module="kvfill", prefix_caching=True)
    request = rig.add(PROMPT)
    assert computed(rig, request) == 32
    assert rig.receipts[request.request_id]["strategy"] == "constant"


def test_only_a_request_that_asks_for_it_is_prefilled_over_filled_blocks():
    rig = Rig(prefix_caching=True)
    computed(rig, add(rig, PROMPT[:161]))
    assert computed(rig, add(rig, uncached_prompt_tokens=999, approximate=True)) == 40
    assert computed(rig, add(rig, uncached_prompt_tokens=999)) == 200
