"""The lengths of a batch, against the population that it stands for."""

import heapq
import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfill.measure import load
from kvfill.measure.commands import report_of
from kvfill.measure.inputs.lengths import Range, RealPrompts, TrafficMix, decode_steps
from kvfill.measure.sweep.csv import to_csv
from tests.support.scripted import ScriptedBackend, sweep

LENGTHS = st.integers(2, 5000)


@given(LENGTHS, LENGTHS, st.integers(1, 300), st.integers(-5, 5))
def test_every_batch_of_a_range_covers_it_and_has_its_mean(one, other, batch, seed):
    low, high = sorted((one, other))
    lengths = Range(low, high, seed).lengths(batch)
    assert lengths == Range(low, high, seed).lengths(batch)
    assert statistics.fmean(lengths) == pytest.approx((low + high) / 2, abs=0.5)
    width = (high - low) / batch
    assert all(abs(low + (i + 0.5) * width - n) <= width / 2 + 0.5 for i, n in enumerate(lengths))


def test_the_seed_changes_the_draw():
    assert Range(2, 5000, 0).lengths(8) != Range(2, 5000, 1).lengths(8)


def test_a_batch_is_what_a_running_server_holds():
    """A simulated server keeps 50 requests going, and is looked at every so often."""
    draw = random.Random(0)
    requests = [(100, 10)] * 80 + [(2000, 20)] * 15 + [(300, 1000)] * 5
    running, seen = [(0, 0, 0)] * 50, []
    for now in range(60_000):
        while running[0][0] <= now:
            prompt_len, output_len = draw.choice(requests)
            heapq.heapreplace(running, (now + output_len, now, prompt_len))
        if now > 2000 and now % 101 == 0:
            seen += [prompt_len + now - start for _, start, prompt_len in running]
    seen.sort()
    fifths = [statistics.fmean(seen[i * len(seen) // 5 :][: len(seen) // 5]) for i in range(5)]
    mix = TrafficMix("trace", decode_steps(*zip(*requests, strict=True), 4096))
    assert mix.lengths(5) == pytest.approx(fifths, rel=0.05)
    assert mix.context == 768  # The prompts' own mean is 395.


@given(st.lists(st.tuples(LENGTHS, st.integers(1, 99)), min_size=1), st.integers(1, 200))
def test_every_batch_of_traffic_has_its_mean(requests, batch):
    steps = [n for start, count in requests for n in range(start, min(start + count, 5001))]
    mix = TrafficMix("trace", decode_steps(*zip(*requests, strict=True), 5000))
    lengths = mix.lengths(batch)
    assert statistics.fmean(lengths) == pytest.approx(statistics.fmean(steps), abs=0.51)
    assert min(steps) <= min(lengths) <= max(lengths) <= mix.longest == max(steps)


@given(st.lists(st.integers(2, 50), min_size=1, max_size=40), st.data())
def test_real_prompts_are_whole_and_none_repeats_while_others_are_unused(lengths, data):
    prompts = [[index] * length for index, length in enumerate(lengths)]
    mix = RealPrompts("file", prompts, [1] * len(prompts))
    batch = data.draw(st.integers(1, len(prompts)))
    chosen = list(mix.prompts(batch))
    assert all(prompt in prompts for prompt in chosen)
    assert (len({prompt[0] for prompt in chosen}), len(chosen)) == (batch, batch)
    assert list(map(len, chosen)) == mix.lengths(batch)


def test_real_prompts_that_cannot_stand_for_their_file_say_so():
    mix = RealPrompts("file", [[1] * 10, [2] * 90], [1, 1])
    assert [[each.kind for each in mix.caveats_at(batch)] for batch in (1, 2, 4)] == [
        ["other_mean_length"],
        [],
        ["prompts_repeat"],
    ]


def test_capacity_the_search_and_the_files_work_on_a_mix(tmp_path):
    backend = ScriptedBackend()
    backend.exceeded_limit = lambda shape: (
        "the KV cache" if sum(n * k for n, k in shape.prompt_lengths.items()) > 2100 else None
    )
    result = sweep(backend, contexts=[200, (100, 300), (9, 5000)], max_tpot_ms=10)
    assert [(found.context, found.mix, found.batch) for found in result.max_batch] == [
        *((200, None, 10), (200, "100..300", 10), (2504, "9..5000", 0))
    ]
    assert "Skipped context 9..5000, batch 1: it exceeds the maximum" in report_of(result).notes[1]
    (tmp_path / "r.csv").write_text(to_csv(result))
    assert load(tmp_path / "r.csv") == result


def test_a_range_up_to_the_models_length_leaves_room_for_the_output():
    result = sweep(ScriptedBackend(), contexts=[(64, 4096)])
    assert [(point.mix, point.context) for point in result.points] == [("64..4064", 2064)]
    assert result.warnings[0].startswith("Context 4096 was measured at 64..4064")
