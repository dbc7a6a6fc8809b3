import pytest
import torch

from tests.support import groups as kv
from tests.support.rig import LAYOUTS, Rig
from tests.support.tokens import prompt_of

PROMPT = prompt_of(100)


def filled(prompt=PROMPT, seed=7, before=(), group=None, **rig):
    rig = Rig([group or kv.attention()], {"strategy": {"name": "random", "seed": seed}}, **rig)
    for other in before:
        rig.add(other)
    request = rig.add(prompt)
    rig.step()
    return rig.pages(request, 3)


def test_values_do_not_depend_on_request_ids_blocks_or_order():
    assert torch.equal(filled(), filled(before=[33, 70]))


@pytest.mark.parametrize("layout", LAYOUTS[1:])
def test_values_do_not_depend_on_the_layout(layout):
    assert torch.equal(filled(), filled(layout=layout))


def test_a_refill_gives_the_same_values():
    rig = Rig(extra={"strategy": "random", "on_preempt": "refill"})
    request = rig.add(PROMPT)
    rig.step()
    first = rig.pages(request, 6)
    rig.preempt_all()
    rig.poison()
    rig.step()
    assert torch.equal(rig.pages(request, 6), first)


def test_seeds_prompts_layers_and_positions_get_different_values():
    last_differs = [*PROMPT[:-1], 1]
    pages = torch.cat([filled(), filled(seed=8), filled(last_differs)]).flatten(0, 1).float()
    assert len(pages.unique(dim=0)) == len(pages) == 18


def test_equal_pages_are_rare_in_a_long_context():
    rig = Rig(extra={"strategy": "random"}, num_blocks=2050)
    request = rig.add(32768)
    rig.step()
    pages = rig.pages(request, 2048)[0].flatten(1).float()
    assert len(pages.unique(dim=0)) > 0.99 * 2048


@pytest.mark.parametrize(
    ("group", "tp", "dcp", "shards"),
    [
        (kv.attention(num_kv_heads=1), 2, 1, [0, 1]),
        (kv.attention(num_kv_heads=1), 4, 1, [0, 0, 1, 1]),  # The model has two KV heads.
        (kv.attention(num_kv_heads=1), 4, 2, [0, 1, 2, 3]),
        (kv.mla(max_tp_shards=1), 2, 1, [0, 0]),
        (kv.mla(max_tp_shards=1), 4, 2, [0, 1, 0, 1]),
        (kv.mamba(), 2, 1, [0, 1]),
        (kv.mamba(tp_replicated=True), 2, 1, [0, 0]),
    ],
)
def test_shards_differ_and_replicas_agree(group, tp, dcp, shards):
    sizes = {"tensor_parallel_size": tp, "decode_context_parallel_size": dcp}
    pages = [filled(group=group, parallel=sizes | {"rank": rank}) for rank in range(tp)]
    for rank, shard in enumerate(shards):
        assert [torch.equal(pages[rank], other) for other in pages] == [s == shard for s in shards]


def test_the_global_generator_is_untouched():
    before = torch.get_rng_state()
    filled()
    assert torch.equal(torch.get_rng_state(), before)
