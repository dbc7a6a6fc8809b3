"""vLLM zeroes new blocks in hybrid and mixed-precision models. A whole fill makes that needless."""

import pytest
import torch

from tests.support import groups as kv
from tests.support.rig import Rig

HYBRID = [kv.attention(), kv.mamba()]


def left_to_zero(groups, extra=None, **options):
    """The blocks that vLLM still zeroes, and the request's blocks in each group."""
    rig = Rig(groups, extra, **options)
    request = rig.add(49)
    output = rig.step()
    return output.new_block_ids_to_zero, *(rig.table(request, i) for i in range(len(groups)))


def test_only_blocks_that_the_fill_leaves_are_zeroed():
    zeroed, attention, _ = left_to_zero(HYBRID, lookahead=20)
    assert zeroed == attention[3:] == attention[-2:]


def test_a_step_whose_new_blocks_are_all_filled_zeroes_none():
    rig = Rig(HYBRID)
    rig.add(48)
    assert rig.step().new_block_ids_to_zero is None


def test_mixed_precision_groups_are_both_written_once():
    zeroed, first, second = left_to_zero(
        [kv.attention(), kv.attention(head_size=4, dtype=torch.float32)]
    )
    assert sorted(zeroed) == sorted([first[3], second[3]])


@pytest.mark.parametrize(("strategy", "filled"), [("none", 0), ("tests.support.plugins:Half", 2)])
def test_what_a_strategy_does_not_write_is_still_zeroed(strategy, filled):
    zeroed, attention, _ = left_to_zero(HYBRID, {"strategy": strategy})
    assert zeroed == attention[filled:]


def test_a_page_with_padding_is_still_zeroed():
    padded = [kv.attention(page_size_padded=2048), kv.mamba(page_size_padded=2048)]
    zeroed, attention, _ = left_to_zero(padded)
    assert zeroed == attention


def test_padding_in_any_of_a_groups_layers_counts():
    latent = kv.mla_spec(head_size=64)
    keys = kv.mla_spec(head_size=132, dtype=torch.uint8, alignment=576)
    groups = [kv.GroupDef("FullAttention", [latent, keys]), kv.mamba()]
    zeroed, blocks, _ = left_to_zero(groups, layout="BLHNC")
    assert zeroed == blocks


@pytest.mark.latest_only
def test_the_benchmark_counts_the_zeroing_that_is_saved(monkeypatch, capsys):
    from benchmarks import zeroing

    monkeypatch.setattr("sys.argv", ["zeroing", "--mib", "8", "--requests", "2", "--repeats", "1"])
    monkeypatch.setattr("logging.disable", lambda level: None)
    zeroing.main()
    assert "| random | 8 | 0 |" in capsys.readouterr().out
