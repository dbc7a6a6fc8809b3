"""Random caches and random traffic against the real scheduler."""

import random
from collections import Counter

import pytest

from tests.support import groups as kv
from tests.support.rig import LAYOUTS, Rig
from tests.support.tokens import prompt_of

STEMS = [prompt_of(120, seed) for seed in range(2)]


def random_rig(draw):
    layout, prefix_caching = draw.choice(LAYOUTS), draw.random() < 0.6
    kinds = [kv.attention, lambda: kv.window(draw.choice([16, 40])), kv.ring]
    if layout in ("LBHNC", "LBNHC", "BLHNC", "BLNHC"):  # The others cannot pad a page.
        kinds.append(lambda: kv.mamba(aligned=prefix_caching))
    groups = [kv.attention(), *(draw.choice(kinds)() for _ in range(draw.randrange(3)))]
    draw.shuffle(groups)
    by_layer = layout in ("LBHNC", "LBNHC")
    for group in groups:
        if by_layer and group.manager in ("FullAttention", "SlidingWindow"):
            group.kernel_block_size = draw.choice([4, 8, 16])
    return Rig(
        groups,
        {"on_preempt": draw.choice(["refill", "refill", "recompute"])},
        layout=layout,
        prefix_caching=prefix_caching,
        storage_per_layer=by_layer and draw.random() < 0.5,
        num_blocks=draw.choice([14, 20]) * len(groups),
    )


def newly_owned(rig, output, admitted):
    """From the scheduler's own records: live blocks of new requests, less the prefix hits."""
    owned = {index: [] for index in range(len(rig.groups))}
    for request, (cached, supplied) in admitted.items():
        assert request.request_id in output.num_scheduled_tokens
        for index, group in enumerate(rig.groups if supplied else []):
            for column, block in enumerate(rig.table(request, index)):
                start = column * group.block_size
                holds_new_tokens = start + group.block_size > cached and start < cached + supplied
                if block and (holds_new_tokens or group.manager in ("Mamba", "CircularBuffer")):
                    owned[index].append(block)
    return owned


def watch_admissions(rig):
    manager, admitted = rig.scheduler.kv_cache_manager, {}
    allocate = manager.allocate_slots

    def watched(request, *args, **kwargs):
        blocks = allocate(request, *args, **kwargs)
        if blocks is not None and "num_external_computed_tokens" in kwargs:
            sizes = kwargs["num_new_computed_tokens"], kwargs["num_external_computed_tokens"]
            admitted[request] = sizes
        return blocks

    manager.allocate_slots = watched
    return admitted


def play(seed):
    draw = random.Random(seed)
    rig = random_rig(draw)
    admitted, seen = watch_admissions(rig), Counter()
    for turn in range(10_000):
        if turn >= 40 and not rig.scheduler.has_requests():
            break
        for _ in range(draw.choice([0, 0, 1, 2]) if turn < 40 else 0):
            shared = draw.choice(STEMS)[: draw.choice([0, 16, 33, 64])]
            rig.add(shared + prompt_of(draw.randint(1, 50), draw.randrange(5)), draw.randint(1, 30))
        if rig.scheduler.requests and draw.random() < 0.05:
            rig.abort(draw.choice(list(rig.scheduler.requests.values())))
            seen["aborts"] += 1
        if turn < 40 and draw.random() < 0.03:
            rig.preempt_all()
        rig.poison()
        admitted.clear()
        output = rig.start_step()
        rig.assert_wrote(newly_owned(rig, output, admitted))
        for request, (cached, supplied) in admitted.items():
            seen.update(tokens=supplied, hits=cached > 0, resumed=request.num_preemptions > 0)
            if not request.num_preemptions:
                assert output.num_scheduled_tokens[request.request_id] == 1
        rig.finish_step(output)
    assert not rig.scheduler.has_requests()
    assert not rig.scheduler.connector._scheduler.requests
    assert rig.metrics["tokens_filled"] == seen["tokens"]
    return seen


@pytest.mark.parametrize("first_seed", range(0, 40, 10))
def test_each_step_fills_what_new_requests_own_and_nothing_else(first_seed):
    seen = sum(map(play, range(first_seed, first_seed + 10)), Counter())
    assert all(seen[event] for event in ("aborts", "hits", "resumed")), "the traffic was too tame"
