import pytest

from kvfill.core.vllm.compat import WORKERS_HEAR_OF_WAKING
from tests.support import groups as kv
from tests.support.rig import Rig

EVERY_BLOCK = list(range(64))


def test_the_cache_is_filled_once_before_serving():
    rig = Rig([kv.attention(), kv.window()], {"startup_fill": True})
    rig.assert_wrote({0: EVERY_BLOCK, 1: EVERY_BLOCK})
    rig.poison()
    request = rig.add(100)
    assert rig.step().num_scheduled_tokens == {request.request_id: 1}
    rig.assert_wrote({})


@pytest.mark.parametrize("strategy", ["random", "tests.support.plugins:Patterned"])
def test_it_works_with_any_synthetic_strategy(strategy):
    rig = Rig(extra={"startup_fill": True, "strategy": strategy})
    pages = rig.layers()[0].flatten(1).float()
    assert pages.isfinite().all()
    assert len(pages.unique(dim=0)) == 64


def test_groups_that_the_engine_zeroes_are_still_filled_for_each_request():
    rig = Rig([kv.attention(), kv.mamba()], {"startup_fill": True})
    rig.assert_wrote({1: EVERY_BLOCK})
    rig.poison()
    request = rig.add(48)
    rig.step()
    rig.assert_wrote({0: rig.table(request), 1: rig.table(request, 1)})


def test_where_formats_overlay_the_null_block_gets_zeros_which_all_of_them_can_read():
    rig = Rig([kv.attention(), kv.mamba()], {"startup_fill": True, "strategy": "random"})
    for state in kv.states_of(rig.groups[1].specs[0], rig.layers(1)[0]):
        assert (bool(state[0].any()), bool(state[1].any())) == (False, True)


def test_the_fill_is_redone_after_sleep():
    rig = Rig(extra={"startup_fill": True})
    rig.add(20)
    rig.run()
    # What the engine does to sleep, a step that runs meanwhile, and waking up.
    assert rig.scheduler.reset_prefix_cache(reset_running_requests=True, reset_connector=True)
    rig.poison()
    rig.step()
    rig.assert_wrote({})
    if WORKERS_HEAR_OF_WAKING:
        rig.worker.restore_kv_caches()
    rig.add(20)
    rig.step()
    rig.assert_wrote({0: EVERY_BLOCK})
    rig.poison()
    rig.step()
    rig.assert_wrote({})


def test_a_cache_reset_beside_running_requests_does_not_overwrite_them():
    rig = Rig(extra={"startup_fill": True})
    rig.add(20)
    rig.step()
    rig.scheduler.reset_prefix_cache(reset_connector=True)
    rig.poison()
    rig.step()
    rig.assert_wrote({})


def test_the_string_false_does_not_turn_it_on():
    Rig(extra={"startup_fill": "false"}).assert_wrote({})


@pytest.mark.parametrize(("hybrid", "warnings"), [(False, 0), (True, 1)])
def test_none_skips_the_prefill_and_writes_nothing(hybrid, warnings, log):
    rig = Rig([kv.attention(), kv.mamba() if hybrid else kv.window()], {"strategy": "none"})
    request = rig.add(100)
    assert rig.step().num_scheduled_tokens == {request.request_id: 1}
    rig.assert_wrote({})
    assert sum("can read as NaN" in line for line in log) == warnings
