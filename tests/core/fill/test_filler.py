import pytest
import torch

from kvfill.core.fill import filler, sources
from kvfill.core.writer import cpu_kernel, table
from kvfill.errors import StrategyError
from tests.support import groups as kv
from tests.support.plugins import Patterned
from tests.support.rig import Rig


def plugin(name):
    return {"strategy": f"tests.support.plugins:{name}"}


def memory_after_a_step(extra):
    rig = Rig([kv.attention().changed(kernel_block_size=8), kv.window(), kv.mamba()], extra)
    for tokens in (100, 2, 170):
        rig.add(tokens)
    rig.step()
    return rig.memory(), rig.worker._worker._filler.writer.launches


def test_a_step_too_large_for_one_launch_writes_the_same_bytes(monkeypatch):
    whole, launches = memory_after_a_step({"strategy": "random"})
    assert launches == 1
    monkeypatch.setattr(filler, "ENTRIES_PER_LAUNCH", 24)
    pieces, launches = memory_after_a_step({"strategy": "random"})
    assert launches > 3
    assert torch.equal(pieces, whole)


def test_the_kernel_picks_what_the_strategy_would():
    seeded, picked = (memory_after_a_step(plugin(name))[0] for name in ("Seeded", "Unseeded"))
    assert torch.equal(seeded, picked)


@pytest.mark.parametrize("strategy", ["constant", "random"])
def test_a_built_in_table_has_no_entry_for_each_layer_and_page(strategy, monkeypatch):
    rig, sizes = Rig([kv.attention(layers=8)], {"strategy": strategy}, num_blocks=101), []
    monkeypatch.setattr(cpu_kernel, "_launch", lambda made, *_: sizes.append(len(made.entries)))
    rig.add(1600)
    rig.step()
    assert sizes == [8 * table.JOB_FIELDS + 2 * 100]


def test_a_simple_strategy_is_asked_for_a_bounded_number_of_values(monkeypatch):
    whole, _ = memory_after_a_step(plugin("Patterned"))
    asked, values = [], Patterned.values
    monkeypatch.setattr(sources, "VALUES_PER_CALL", 1600)
    monkeypatch.setattr(Patterned, "values", lambda *args: asked.append(args) or values(*args))
    assert torch.equal(memory_after_a_step(plugin("Patterned"))[0], whole)
    assert max(len(pages) * layer.numel for _, layer, pages in asked) <= 1600


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("WrongShape", r"'wrong-shape', in values\(\): the shape .* must be \[3, 16, 2, 16\]"),
        ("WrongDtype", r"'wrong-dtype', in values\(\): the dtype .* is torch.int32"),
        ("NanBank", r"'nan-bank', in bank\(\): a value for .* is not finite"),
        ("WildPick", r"'wild-pick', in pick\(\): picks 0 to 4097 reach outside the bank"),
        ("WildSeeded", r"'wild-seeded', in seeded_picks\(\): picks 0 to 7 reach outside the bank"),
        ("OddSeeded", r"'odd-seeded', in seeded_picks\(\): the count 3 is not a power of 2"),
    ],
)
def test_a_broken_strategy_is_refused_by_name_at_start_up(name, message):
    with pytest.raises(StrategyError, match=message):
        Rig(extra=plugin(name))


def test_a_bad_pick_that_the_dry_run_missed_is_refused_before_any_write():
    rig = Rig([kv.mamba(), kv.attention()], plugin("LateWildPick"))
    rig.add(100)
    with pytest.raises(StrategyError, match=r"'late-wild-pick'.* outside the bank"):
        rig.step()
    rig.assert_wrote({})
