"""Caches that are registered in other ways than one tensor of exactly the scheduler's blocks."""

import pytest
import torch

from kvfill.errors import KVFillError
from tests.support import groups as kv
from tests.support.recorder import Recorder
from tests.support.rig import Rig
from tests.support.tokens import prompt_of

RESERVED = 64
# Where the heads lie outside the blocks, an extensible cache registers its whole reservation.
UNCOMMITTED = pytest.mark.parametrize("committed", [60, RESERVED // 2])
HEADS_OUTSIDE = pytest.mark.parametrize("layout", ["LHBNC", "BHLNC"])


@UNCOMMITTED
@HEADS_OUTSIDE
def test_only_committed_blocks_are_filled(layout, committed):
    rig = Rig(layout=layout, num_blocks=committed, reserved_blocks=RESERVED)
    assert len(rig.layers()[0]) == RESERVED
    request = rig.add(16 * (committed - 1))
    rig.step()
    rig.assert_wrote({0: rig.table(request)})
    rig = Rig(
        extra={"startup_fill": True}, layout=layout, num_blocks=committed, reserved_blocks=RESERVED
    )
    rig.assert_wrote({0: range(committed)})


@UNCOMMITTED
@HEADS_OUTSIDE
def test_only_committed_blocks_are_recorded_replayed_and_wiped(layout, committed, tmp_path):
    options = {"layout": layout, "num_blocks": committed, "reserved_blocks": RESERVED}
    recorder = Recorder(**options)

    def forward(request, start, stop):
        for layer in recorder.rig.layers():
            layer[recorder.rig.table(request)] = (
                torch.tensor([1.0, 2, 3]).view(3, 1, 1, 1).to(layer)
            )

    recorder.record(prompt_of(49), tmp_path, forward)
    recorder.rig.worker.wipe_cache()
    recorder.rig.assert_wrote({0: range(committed)})
    rig = Rig(extra={"strategy": {"name": "replay", "path": str(tmp_path)}}, **options)
    request = rig.add(prompt_of(49))
    rig.step()
    rig.assert_wrote({0: rig.table(request)[:3]})
    assert [page.unique().tolist() for page in rig.pages(request, 3)[1]] == [[1], [2], [3]]


def apart(container, pages_per_block, strided):
    """Keys and values as `[pages, tokens, heads, channels]`, and each state by itself."""
    shape = 2, 64 * pages_per_block, 16 // pages_per_block, 2, 8
    sides = torch.full(shape, torch.nan, dtype=torch.bfloat16)
    if strided:
        sides = sides.permute(1, 2, 3, 0, 4).contiguous().permute(3, 0, 1, 2, 4)
    states = torch.full((64, 3, 10), torch.nan).bfloat16(), torch.full((64, 2, 4, 8), torch.nan)
    return container(sides), container(states)


@pytest.mark.parametrize(
    ("container", "pages_per_block", "strided"),
    [(tuple, 1, False), (list, 4, False), (tuple, 1, True)],
)
def test_a_layer_of_several_tensors_is_filled(container, pages_per_block, strided):
    rig = Rig([kv.attention(layers=1), kv.mamba(layers=1)], {"fill_mean": 0.5})
    caches = apart(container, pages_per_block, strided)
    rig.worker.register_kv_caches(dict(zip(rig.caches, caches, strict=True)))
    rig.add(20)
    rig.step()
    for cache in caches:
        for tensor in cache:
            tensor.fill_(torch.nan)
    request = rig.add(40)
    rig.step()
    for index, cache in enumerate(caches):
        for tensor in cache:
            blocks = tensor.unflatten(0, (64, -1)).flatten(1)
            assert (~blocks.isnan()).any(1).nonzero().flatten().tolist() == rig.table(
                request, index
            )
            assert (blocks[rig.table(request, index)] == 0.5).all()


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        ((), "no cache tensor for model.layers.00.attn"),
        ([torch.zeros(64, 8), None], "no cache tensor for model.layers.00.attn"),
        ([torch.zeros(3, 8)], "has 3 pages, too few for 64 blocks"),
        ([torch.zeros(8, 64).T], r"shape \[64, 8\] has strides \[1, 64\]"),
        (torch.zeros(2, 64, 16, 2, 8), r"not \[pages, heads, slots, content\]"),
    ],
)
def test_tensors_whose_pages_cannot_be_found_stop_the_start(cache, message):
    rig = Rig([kv.attention(layers=1)])
    with pytest.raises(KVFillError, match=message):
        rig.worker.register_kv_caches(dict.fromkeys(rig.caches, cache))
