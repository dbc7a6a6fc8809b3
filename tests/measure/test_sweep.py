"""Sweeps on a scripted backend, where the true numbers are known."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfill.measure.backend import largest_passing
from kvfill.measure.commands import report_of
from kvfill.measure.inputs.workload import random_prompts
from kvfill.measure.sweep.columns import steps_table
from tests.support.scripted import ScriptedBackend, run_of, sweep


def noisy(deviation, seed=0):
    draw = random.Random(seed)
    return ScriptedBackend(lambda batch: 5 * draw.lognormvariate(0, deviation))


def test_a_steady_point_is_reported_as_it_is_with_no_warning():
    result = sweep(ScriptedBackend(), batches=[4])
    (point,) = result.points
    assert [point.tpot_ms, point.tpot_ms_mean, point.tpot_ms_median] == pytest.approx([5] * 3)
    assert [point.tpot_ms_low, point.tpot_ms_high, *point.repeat_tpot_ms] == pytest.approx([5] * 5)
    assert (point.tokens_per_s, point.admission_ms) == pytest.approx((800, 100))
    assert (point.noisy, point.acceptance_length, point.requested_context) == (False, None, None)
    assert (result.warnings, result.complete) == ([], True)


def test_a_noisy_point_keeps_its_repeats_and_is_marked():
    steps = iter([1, 4, 5, 8])  # The first is the warm-up's.
    result = sweep(ScriptedBackend(lambda batch: next(steps)))
    (point,) = result.points
    assert point.repeat_tpot_ms == pytest.approx([4, 5, 8])
    assert (point.tpot_ms_low, point.tpot_ms_high) == pytest.approx((1.912, 13.08), rel=1e-3)
    assert (point.noisy, point.spread) == (True, pytest.approx(0.8))
    assert result.warnings[0].startswith("Noisy at context 8, batch 1")
    assert "5.00 (1.91 to 13.1)*" in report_of(result).table.rows[0]


def test_one_repeat_claims_no_interval():
    (point,) = sweep(ScriptedBackend(), repeats=1).points
    assert (point.tpot_ms_low, point.tpot_ms_high, point.noisy) == (None, None, None)


@pytest.mark.parametrize("settings", [{"repeats": 3}, {"precision": 2}, {"repeats": None}])
def test_the_interval_covers_the_truth(settings):
    points = [sweep(noisy(0.03, seed), output_len=8, **settings).points[0] for seed in range(300)]
    covered = sum(point.tpot_ms_low <= 5 <= point.tpot_ms_high for point in points) / len(points)
    assert 0.935 <= covered <= 0.99


def test_precision_repeats_until_it_is_reached_or_the_cap_is():
    (point,) = sweep(noisy(0.03), precision=2).points
    assert 5 < len(point.repeat_tpot_ms) < 30
    assert (point.tpot_ms_high <= 1.02 * point.tpot_ms, point.noisy) == (True, False)
    assert len(sweep(ScriptedBackend(), precision=2).points[0].repeat_tpot_ms) == 5
    result = sweep(noisy(0.1), precision=2)
    assert (len(result.points[0].repeat_tpot_ms), result.points[0].noisy) == (30, True)
    assert "not within 2%" in result.warnings[0]


def test_too_few_steps_are_made_more_where_there_is_room():
    result = sweep(ScriptedBackend(), output_len=4)
    assert (result.points[0].timed_steps >= 9, result.caveats) == (True, [])
    full = sweep(ScriptedBackend(), contexts=[4092], output_len=4)
    assert [caveat.kind for caveat in full.caveats] == ["few_steps"]


def test_on_its_defaults_it_repeats_until_the_runs_agree_or_time_is_up():
    def repeats(backend):
        return len(sweep(backend, repeats=None).points[0].repeat_tpot_ms)

    assert repeats(ScriptedBackend()) == 5
    assert 5 < repeats(noisy(0.03, seed=0)) < 30
    assert repeats(ScriptedBackend(lambda batch: 200)) == 3


def test_the_models_own_length_is_measured_with_room_for_the_output():
    backend = ScriptedBackend()
    result = sweep(backend, contexts=[4064, 4096, 4097], repeats=1)
    assert [(p.context, p.requested_context) for p in result.points] == [(4064, 4096)]
    assert backend.runs[1:] == [(4064, 1)]
    assert result.warnings[0].startswith("Context 4096 was measured at 4064")
    assert report_of(result).notes == [
        "Skipped context 4097, batch 1: it exceeds the maximum length of 4096 tokens, "
        "which is set by the model."
    ]


def test_a_batch_that_never_decoded_together_invents_no_limit():
    backend = ScriptedBackend()
    backend.run = lambda prompts, _: run_of([(index, index, 1) for index in range(len([*prompts]))])
    result = sweep(backend, batches=[4, 16])
    assert [skipped.largest_batch for skipped in result.skipped] == [15, 15]
    never, too_large = report_of(result).notes
    assert never.endswith("never decoded together (there is no room for longer outputs).")
    assert too_large.endswith("it exceeds the KV cache. The largest batch that fits is 15.")


@given(st.integers(0, 20), st.integers(0, 20))
def test_the_search_answers_with_a_measured_point_and_its_real_limit(under_target, fits):
    backend = ScriptedBackend(lambda batch: batch, fits)
    result = sweep(backend, max_tpot_ms=under_target + 0.5, repeats=1, output_len=8)
    (found,) = result.max_batch
    assert found.batch == min(under_target, fits)
    assert found.tpot_ms == (pytest.approx(found.batch) if found.batch else None)
    assert found.limited_by == ("--max-tpot-ms" if under_target < fits else "the KV cache")
    confirmations = len(backend.runs) - len(set(backend.runs))
    assert confirmations == (found.batch > (under_target + 0.5) / 2)
    assert result.warnings == []


def test_an_answer_that_noise_could_change_is_called_uncertain():
    wobble = itertools.cycle([0.98, 1, 1.02])
    backend = ScriptedBackend(lambda batch: batch * next(wobble))
    assert sweep(backend, max_tpot_ms=4.5).warnings == []
    for target in (4.05, 4.95):
        (warning,) = sweep(backend, max_tpot_ms=target).warnings
        assert warning.startswith("The largest batch at context 8 is uncertain")


@pytest.mark.parametrize("fidelity", ["synthetic", "tiled", None, "exact"])
def test_acceptance_is_shown_and_trusted_only_on_real_text(fidelity):
    result = sweep(ScriptedBackend(drafts=3, accepts=1, fidelity=fidelity), batches=[2])
    (point,) = result.points
    assert (point.acceptance_length, point.tpot_ms) == (2, pytest.approx(2.5))
    steps = 2 * point.timed_steps
    assert (point.accepted_tokens, point.drafted_tokens) == (steps, 3 * steps)
    assert "2.00" in report_of(result).table.rows[0]
    assert f"{steps}/{3 * steps}" in steps_table(result).rows[0]
    warned = [warning for warning in result.warnings if "not those of real traffic" in warning]
    assert len(warned) == (fidelity != "exact")


def test_what_vllm_forces_is_said_in_place_of_that_warning():
    forced = {"forced_acceptance_length": 3.0, "forced_routing": "uniform_random"}
    assert sweep(ScriptedBackend(drafts=3, accepts=2), provenance=forced).warnings == [
        "vLLM forces an acceptance length of 3, whatever the cache holds.",
        "vLLM forces the routing to experts (uniform_random), whatever the cache holds.",
    ]
    missed = sweep(ScriptedBackend(drafts=3, accepts=0), provenance=forced)
    assert missed.warnings[0].startswith("The acceptance length is not the forced 3")


def test_the_result_so_far_follows_every_point():
    seen = []
    final = sweep(ScriptedBackend(), seen.append, batches=[1, 2, 99])
    results = [progress.result for progress in seen if progress.result]
    sizes = [(len(result.points), len(result.skipped), result.complete) for result in results]
    assert sizes == [(1, 0, False), (2, 0, False), (2, 1, False), (2, 1, True)]
    assert (results[-1], str(seen[-1])) == (final, "[3/3] Measured")


@given(st.integers(0, 300), st.integers(0, 300))
def test_the_search_finds_the_largest_passing_batch_in_few_trials(answer, most):
    tried = []
    assert largest_passing(lambda n: tried.append(n) or n <= answer, most) == min(answer, most)
    assert len(set(tried)) == len(tried) <= 18
    assert max(tried, default=0) <= max(1, 2 * answer)


def test_every_request_gets_its_own_prompt_and_last_token():
    prompts = list(random_prompts(512, [8] * 500, (0,)))
    assert len({prompt[-1] for prompt in prompts}) == len({tuple(p[:-1]) for p in prompts}) == 500
