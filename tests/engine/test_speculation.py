"""Drafters on a filled cache. Their layers have KV of their own, which replay has to restore."""

import json

import pytest

from kvfill.core.recording.reader import RecordingReader
from kvfill.measure import load
from tests.support import drafters
from tests.support.engines import NGRAM, assert_replay_equals_prefill, flags_for
from tests.support.processes import in_process, kvfill
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine


@pytest.mark.both_engines
def test_ngram_speculation_decodes_on_a_filled_cache(tiny, tmp_path):
    flags = flags_for("llama", "--speculative-config", NGRAM)
    real, replayed, constant = assert_replay_equals_prefill(
        tiny("llama"), flags, [prompt_of(20) * 5] * 2, tmp_path, ["constant"], output_len=24
    )
    # Not `drafted`: vLLM may pad a filled request's first step with drafts that it then rejects.
    assert replayed.counts["accepted"] == real.counts["accepted"] > 0
    assert constant.counts["tokens_filled"] == 2 * 99
    assert constant.counts["drafted"] > 0


@pytest.mark.both_engines
def test_a_draft_models_layers_are_recorded(tiny, tmp_path):
    draft = {"model": str(tiny("llama")), "method": "draft_model", "num_speculative_tokens": 2}
    flags = flags_for("llama", "--speculative-config", json.dumps(draft))
    prompts = [prompt_of(length, length) for length in (130, 333)]
    real, replayed, _ = assert_replay_equals_prefill(
        tiny("llama"), flags, prompts, tmp_path, ["random"]
    )
    assert len(RecordingReader(tmp_path / "recording").manifest.ranks[0]) == 8
    # The model drafts for itself, so with the right KV every draft is accepted.
    assert replayed.counts["accepted"] >= real.counts["accepted"] - 2 > 0


def keep_drafts(worker):
    speculator = worker.model_runner.speculator
    propose, worker.drafts = speculator.propose, []

    def propose_and_keep(*args, **kwargs):
        drafts = propose(*args, **kwargs)
        worker.drafts.append(drafts.tolist())
        return drafts

    speculator.propose = propose_and_keep


def take_drafts(worker):
    drafts, worker.drafts = worker.drafts, []
    return drafts


def runs_and_drafts(model, flags, prompts, path):
    from tests.support.driver import started

    with started(model, flags) as engine:
        replay = engine.record(prompts, path)
        engine.on_workers(keep_drafts)
        return [
            (engine.run(strategy, prompts, 6), engine.on_workers(take_drafts))
            for strategy in ("prefill", replay, "random")
        ]


@pytest.mark.latest_only
@pytest.mark.parametrize("build", [drafters.eagle, drafters.eagle3, drafters.mtp])
def test_replay_gives_real_prefills_tokens_and_drafts(build, tiny, tmp_path):
    """An untrained drafter is always rejected, so only its drafts show what its KV holds."""
    model, speculation = build(tiny("llama"), tmp_path / "drafter")
    speculation["num_speculative_tokens"] = 2
    flags = flags_for("llama", "--speculative-config", json.dumps(speculation))
    (real, real_drafts), (replayed, replayed_drafts), (random, random_drafts) = in_process(
        runs_and_drafts, model, flags, [prompt_of(130)], tmp_path / "recording"
    )
    assert len(RecordingReader(tmp_path / "recording").manifest.ranks[0]) == 4 + 1
    assert replayed.token_ids == real.token_ids != random.token_ids
    assert replayed_drafts == real_drafts != random_drafts
    assert replayed.prefilled_tokens == random.prefilled_tokens == 0
    assert replayed.counts["drafted"] > 0


def test_drafts_are_checked_with_the_requests_own_sampling(tiny, tmp_path):
    """The model drafts for itself, and a top-k of 1 leaves it only its own draft to choose."""
    draft = {"model": str(tiny("llama")), "method": "draft_model", "num_speculative_tokens": 2}
    done = kvfill(
        *("bench", tiny("llama"), *flags_for("llama", "--speculative-config", json.dumps(draft))),
        *("--strategy", "prefill", "--temperature", 0.7, "--top-k", 1, "--context", 40),
        *("--batch", 2, "--output-len", 40, "--repeats", 1, "--json", tmp_path / "r.json"),
    )
    assert done.code == 0, done.err
    assert load(tmp_path / "r.json").points[0].acceptance_length > 2.8
