"""Stitched contexts on the real scheduler and allocator, read back as vLLM reads them."""

from collections import Counter
from functools import partial

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from kvfill.core.recording.replay.stitching import SINK_TOKENS
from tests.support import groups as kv
from tests.support import readers
from tests.support.formats import FORMATS, case, with_modules
from tests.support.passages import Stitched
from tests.support.recordings import noise
from tests.support.replays import receipt_of
from tests.support.rig import LAYOUTS, POISON
from tests.support.tokens import prompt_of

PASSAGES = [prompt_of(length, length) for length in (100, 91, 120, 113)]
# Each holds one token throughout, so that a value tells its passage.
MONOTONE = [[token] * 100 for token in (10, 20, 30, 40)]
FLOATS = {"dtype": torch.float32}
assert_close = partial(torch.testing.assert_close, atol=2e-3, rtol=0)


def read(rig, request, group=0, reader=None):
    """The second layer's `[slots, heads, channels]`."""
    reader = reader or readers.elements(torch.float32)
    rows = rig.worker._groups[group].pages_of(torch.tensor(rig.table(request, group))).tolist()
    return reader(rig.layers(group)[1], rows).transpose(1, 2).flatten(0, 1)


def filled(stitched, prompt, group=0, reader=None, **options):
    rig = stitched.rig(**options)
    request = rig.add(prompt)
    rig.step()
    values = read(rig, request, group, reader)
    assert receipt_of(rig, request) == ("stitched", len(prompt) - 1, 0)
    return values[: len(prompt) - 1]


def in_place(toy, prompt):
    """What a real prefill would give."""
    return toy.values(prompt[:-1], range(len(prompt) - 1))


@pytest.fixture
def stitched(tmp_path):
    return Stitched(tmp_path, [kv.attention(**FLOATS)], PASSAGES)


@pytest.mark.parametrize("name", [case(name) for name in FORMATS])
def test_the_last_passage_is_at_its_positions_in_every_format(name, tmp_path):
    cache_dtype, group, reader, error, layouts, _ = FORMATS[name]
    stitched = Stitched(tmp_path, [group()], MONOTONE, cache_dtype=cache_dtype, layout=layouts[0])
    toy = stitched.toy()
    size = toy.page.tokens_per_slot
    values = filled(stitched, prompt_of(607) + MONOTONE[2], reader=reader)
    last = range(-(-(607 + SINK_TOKENS) // size), 706 // size)
    expected = toy.values([30] * len(last), [slot * size for slot in last])
    # Rounded when recorded, by errors of which a turn can add two up, and again after it.
    assert (values[last] - expected).abs().max() <= 2.5 * error * expected.abs().max()
    assert (values[last] - expected).square().mean() <= max(2 * error**2, 1e-4)


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_token_of_the_last_passage_lands_in_its_slot(layout, neox, tmp_path):
    group = kv.attention(block_size=32, **FLOATS)
    group = group.changed(kernel_block_size=16) if layout.startswith("LB") else group
    stitched = Stitched(tmp_path, [group], PASSAGES, neox, layout=layout)
    prompt = prompt_of(1003) + PASSAGES[1][:77]
    last = slice(1003 + SINK_TOKENS, None)
    assert_close(filled(stitched, prompt)[last], in_place(stitched.toy(), prompt)[last])


def test_a_built_prompt_is_the_text_that_the_cache_holds(tmp_path_factory):
    @settings(max_examples=20, phases=[Phase.generate])
    @given(
        st.lists(st.integers(50, 150), min_size=1, max_size=5),
        st.integers(50, 900),
        st.sampled_from([4, 16, 48, 256]),
    )
    def holds(lengths, context, block_size):
        passages = [prompt_of(length, seed) for seed, length in enumerate(lengths)]
        group = kv.attention(block_size=block_size, **FLOATS)
        stitched = Stitched(tmp_path_factory.mktemp("passages"), [group], passages)
        rig, (prompt,) = stitched.rig(num_blocks=256), stitched.prompts(context)
        request = rig.add(prompt)
        rig.step()
        blocks = rig.table(request)[: -(-(context - 1) // block_size)]
        assert (rig.memory()[~rig.mask_of({0: blocks})] == POISON).all()
        assert all(layer[blocks].isfinite().all() for layer in rig.layers())
        values, expected = read(rig, request)[: context - 1], in_place(stitched.toy(), prompt)
        assert_close(values[..., 8:], expected[..., 8:])
        assert_close(values[-8:], expected[-8:])
        assert_close(values[:SINK_TOKENS], expected[:SINK_TOKENS])

    holds()


def test_the_sink_stands_once_and_the_last_passage_nowhere_else(tmp_path):
    passages = [[1] * SINK_TOKENS + passage for passage in MONOTONE]
    stitched = Stitched(tmp_path, [kv.attention(**FLOATS)], passages)
    values = filled(stitched, prompt_of(2000) + passages[2])[:, 0, -1]
    of_token = stitched.toy().values(list(range(41)), [0] * 41)[:, 0, -1]
    tokens = (values[:, None] == of_token).int().argmax(1).tolist()
    assert (tokens[:SINK_TOKENS], tokens[-99:]) == ([1] * SINK_TOKENS, [30] * 99)
    assert Counter(tokens[SINK_TOKENS:-99]).keys() == {10, 20, 40}


def test_no_unturned_key_seems_as_recent_as_the_last_passage(stitched):
    """In a short context, an earlier passage's own positions would overlap the last one's."""
    for prompt in stitched.prompts(*[110] * 4):
        values, real = filled(stitched, prompt), in_place(stitched.toy(), prompt)
        for at in range(109):
            if not torch.allclose(values[at], real[at], atol=2e-3):
                at_each = stitched.toy().values([prompt[at]] * 120, range(120))
                position = int((at_each - values[at]).abs().sum((1, 2)).argmin())
                assert position < last_passage_start(prompt)


def last_passage_start(prompt):
    for start in range(len(prompt)):
        rest = prompt[start:]
        if any(passage[SINK_TOKENS:][: len(rest)] == rest for passage in PASSAGES):
            return start
    raise AssertionError("it ends with no passage")


def test_all_of_a_window_is_at_its_positions(tmp_path):
    groups = [kv.attention(**FLOATS), kv.window(300, **FLOATS)]
    stitched = Stitched(tmp_path, groups, PASSAGES)
    (prompt,) = stitched.prompts(1000)
    assert_close(filled(stitched, prompt, group=1)[-299:], in_place(stitched.toy(1), prompt)[-299:])


def test_a_window_of_which_only_the_end_was_kept_is_the_last_passages(tmp_path):
    window = with_modules(kv.window(40, **FLOATS), "CompressorBackend")
    stitched = Stitched(tmp_path, [kv.attention(**FLOATS), window], PASSAGES)
    prompt = prompt_of(500) + PASSAGES[2]
    assert_close(filled(stitched, prompt, group=1)[-39:], in_place(stitched.toy(1), prompt)[-39:])


def test_a_recurrent_state_is_that_of_the_last_passage_which_ends_whole(tmp_path):
    stitched = Stitched(tmp_path, [kv.attention(), kv.mamba()], PASSAGES)
    rig = stitched.rig()
    requests = [rig.add(prompt_of(300) + PASSAGES[1]), rig.add(prompt_of(300, 1))]
    rig.step()
    toy, found = stitched.toy(), []
    for request in requests:
        last = read(rig, request, reader=readers.elements(torch.bfloat16))[
            request.num_prompt_tokens - 2
        ]
        (passage,) = [
            p
            for p in PASSAGES
            if torch.equal(toy.values(p[-2:-1], [0])[0, :, 8:].bfloat16(), last[:, 8:].bfloat16())
        ]
        for layer in rig.worker._groups[1].layers:
            state = layer.view[rig.table(request, 1)]
            assert torch.equal(state, noise(passage, 0, layer.name, layer.page_format))
        found.append(passage)
    assert found[0] == PASSAGES[1]


def test_pages_of_an_unknown_order_are_copied_whole_and_that_is_said(tmp_path, log):
    group = with_modules(kv.attention(), "CPU_ATTN", isa="amx")
    stitched = Stitched(tmp_path, [group], PASSAGES)
    rig = stitched.rig()
    request = rig.add(prompt_of(700) + PASSAGES[0])
    rig.step()
    layer = rig.worker._groups[0].layers[0]
    recorded = [noise(passage, 0, layer.name, layer.page_format) for passage in PASSAGES]
    places = [
        next(
            (p, i)
            for p, pages in enumerate(recorded)
            for i in range(len(pages))
            if torch.equal(page, pages[i])
        )
        for page in layer.view[rig.table(request)]
    ]
    assert (places[0], places[-1]) == ((0, 0), (0, 5))
    assert all(0 < page < (len(PASSAGES[passage]) - 1) // 16 for passage, page in places[1:])
    assert any("unrotated in 2 of 2 attention layers" in line for line in log)


def test_a_recording_without_rules_is_copied_unrotated_and_that_is_said(tmp_path, log):
    stitched = Stitched(tmp_path, [kv.attention(**FLOATS)], PASSAGES, with_rules=False)
    values = filled(stitched, prompt_of(500) + PASSAGES[3])
    assert_close(values[-96:], in_place(stitched.toy(), PASSAGES[3])[-96:])
    assert any("unrotated" in line and "Record it again" in line for line in log)


def test_a_recording_with_rules_gives_no_such_warning(stitched, log):
    stitched.rig()
    assert not any("unrotated" in line for line in log)


def test_values_depend_on_the_prompt_alone(stitched):
    prompts = [prompt_of(333, seed) for seed in range(3)]
    rig = stitched.rig()
    exact, *requests = [rig.add(prompt) for prompt in [PASSAGES[0], *prompts]]
    rig.step()
    assert torch.equal(read(rig, exact)[:99], in_place(stitched.toy(), PASSAGES[0]))
    for prompt, request in zip(prompts, requests, strict=True):
        assert torch.equal(read(rig, request)[:332], filled(stitched, prompt))


@pytest.mark.parametrize("built", [True, False])
def test_a_batch_of_256_ends_in_many_ways(built, tmp_path):
    passages = [prompt_of(256, seed) for seed in range(32)]
    stitched = Stitched(tmp_path, [kv.attention(block_size=64, **FLOATS)], passages)
    prompts = (
        stitched.prompts(*[320] * 256) if built else [prompt_of(320, 99 + i) for i in range(256)]
    )
    rig = stitched.rig(num_blocks=256 * 5 + 1)
    requests = [rig.add(prompt) for prompt in prompts]
    rig.step()
    endings = torch.stack([read(rig, request)[315:319].flatten() for request in requests])
    # By chance, 8 pairs of 256 are expected to share one of 4,096 endings.
    assert len(endings.unique(dim=0)) >= (256 if built else 240)


def test_too_few_endings_for_a_batch_are_warned_of(tmp_path, log):
    stitched = Stitched(tmp_path, [kv.attention(), kv.mamba()], PASSAGES)
    assert len({tuple(prompt[-9:-1]) for prompt in stitched.prompts(*[300] * 4)}) == 4
    assert not any("too few passages" in line for line in log)
    assert len(set(map(tuple, stitched.prompts(*[300] * 8)))) == 8
    assert any("too few passages" in line for line in log)


@pytest.mark.parametrize("length", [2, 3, 16, 17, 18, 33, 60])
def test_a_context_shorter_than_a_passage_is_filled(length, stitched):
    assert filled(stitched, prompt_of(length, 7)).isfinite().all()


def test_the_shortest_passage_is_enough(tmp_path):
    stitched = Stitched(tmp_path, [kv.attention(**FLOATS)], [[5, 6]])
    assert_close(filled(stitched, prompt_of(99))[-1], stitched.toy().values([5], [97])[0])


def test_one_more_turn_stays_exact_unless_the_prompt_ends_with_a_passage(stitched):
    rig = stitched.rig()
    turn, other = rig.add(PASSAGES[2] + prompt_of(40)), rig.add(PASSAGES[2] + PASSAGES[1][:40])
    assert receipt_of(rig, turn) == ("exact", 119, 40)
    assert receipt_of(rig, other) == ("stitched", 159, 0)
    assert rig.metrics["requests_filled:stitched"] == 1


def test_after_a_refill_the_last_passage_ends_where_the_context_now_does(stitched):
    rig = stitched.rig(on_preempt="refill")
    request = rig.add(prompt_of(200) + PASSAGES[0], max_tokens=20)
    for _ in range(5):
        rig.step()
    rig.preempt_all()
    rig.step()
    expected = stitched.toy().values(PASSAGES[0][-21:-1], range(284, 304))
    assert_close(read(rig, request)[284:304], expected)


def test_a_small_bank_shortens_the_stream_and_keeps_every_last_passage(stitched):
    for prompt in stitched.prompts(*[600] * 4, bank_mib=0):
        values, real = filled(stitched, prompt, bank_mib=0), in_place(stitched.toy(), prompt)
        assert_close(values[..., 8:], real[..., 8:])
        assert_close(values[-30:], real[-30:])
