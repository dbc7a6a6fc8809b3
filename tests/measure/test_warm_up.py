"""A sweep on a card that slows down once it has been under load for a while."""

from dataclasses import replace

import pytest

from kvfill.measure.engines.warm_up import warm_run
from kvfill.measure.results.timer import time_run
from kvfill.measure.sweep.config import MAX_PRECISE_REPEATS
from tests.support.scripted import StepByStep, sweep


class Card(StepByStep):
    """Its steps take 10% longer after 1.5 s of load, and a rest of 0.3 s undoes that."""

    def __init__(self, step_ms, is_on_gpu=True, room=1 << 20, rest_ms=0):
        super().__init__(self._step_ms)
        self.info = replace(self.info, is_on_gpu=is_on_gpu, max_model_len=1 << 20)
        self.cold_ms, self.loaded_ms, self.room, self.outputs = step_ms, 0, room, []
        self.rest_ms, self.now = rest_ms, 0.0

    def _step_ms(self, batch, step):
        self.loaded_ms += (ms := self.cold_ms * (1.1 if self.loaded_ms > 1500 else 1))
        return ms + self.rest_ms * (step == 0)

    def exceeded_limit(self, shape):
        is_over = shape.output_len > self.room or sum(shape.prompt_lengths.values()) > 4
        return "the KV cache" if is_over else None

    def run(self, prompts, output_len):
        self.outputs.append(output_len)
        self.loaded_ms *= self.rest_ms < 300
        run = super().run(prompts, output_len)
        run.sent_at, self.now = self.now, self.now + run.timeline.time.max()
        return run


def test_a_card_that_rests_during_each_admission_is_brought_under_load_each_time():
    result = sweep(Card(5, rest_ms=400), contexts=[32768])
    assert result.points[0].repeat_tpot_ms == pytest.approx([5.5] * 3)
    assert result.caveats == []


@pytest.mark.parametrize(("context", "room"), [(1024, 999), (32768, 60)])
def test_with_no_room_for_that_the_point_says_that_the_card_had_rested(context, room):
    result = sweep(Card(5, rest_ms=400, room=room), contexts=[context])
    assert result.points[0].tpot_ms == pytest.approx(5)
    assert [caveat.kind for caveat in result.caveats] == ["rested_gpu"]


@pytest.mark.parametrize(
    ("context", "room", "output_len"), [(32768, 999, 133), (1024, 999, 73), (32768, 40, 40)]
)
def test_only_the_settled_card_is_timed_for_long_enough(context, room, output_len):
    card = Card(5, room=room)
    (point,) = sweep(card, contexts=[context]).points
    assert point.repeat_tpot_ms == pytest.approx([5.5] * len(point.repeat_tpot_ms))
    assert 2000 <= point.timed_steps * 5.5 < 3000
    assert card.outputs[-1] == output_len


def test_off_a_gpu_nothing_is_added():
    card = Card(5, is_on_gpu=False)
    assert sweep(card, contexts=[32768]).points[0].tpot_ms == pytest.approx(5)
    assert card.outputs[1:] == [32] * 3


def test_slow_steps_lose_no_run_and_short_runs_stop_at_the_cap():
    card = Card(100)
    assert (len(sweep(card).points[0].repeat_tpot_ms), card.outputs[1:]) == (3, [32] * 3)
    assert len(sweep(Card(5), output_len=4).points[0].repeat_tpot_ms) == MAX_PRECISE_REPEATS


@pytest.mark.parametrize(("is_on_gpu", "step_ms"), [(True, 5.5), (False, 5)])
def test_a_comparison_times_a_settled_card_too(is_on_gpu, step_ms):
    run = warm_run(Card(5, is_on_gpu), [[1, 2]], 32)
    assert time_run(run).step_ms_median == pytest.approx(step_ms)
