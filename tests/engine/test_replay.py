"""Recorded and replayed, against a real prefill."""

import json
import os
import shutil

import pytest
import torch

from kvfill.core.recording.reader import RecordingReader
from kvfill.errors import KVFillError
from tests.support.engines import (
    FP8,
    NEEDS_FP8,
    SMOLLM,
    SMOLLM_FLAGS,
    assert_replay_equals_prefill,
    flags_for,
    generate,
    record_and_run,
    runs,
    write_prompts,
)
from tests.support.installed import LATEST
from tests.support.processes import ROOT, in_process, kvfill
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine

# The recorded part ends just under, on and just over a block boundary, and after several chunks.
PROMPTS = [prompt_of(length, length) for length in (2, 128, 129, 130, 333)]
CHUNKED = ["--max-num-batched-tokens", "96", "--max-num-seqs", "8"]
# The CPU build's pipeline stages work only when they are traced.
PIPELINE = [
    "-pp",
    "2",
    *["--no-enforce-eager", "-cc", '{"mode": 2, "backend": "eager"}'] * (not LATEST),
]


def record(model, flags, prompts, tmp_path):
    file = write_prompts(tmp_path / "prompts.jsonl", prompts)
    done = kvfill("record", model, "--prompts", file, "--out", tmp_path / "recording", *flags)
    assert done.code == 0, done.err
    return {"name": "replay", "path": str(tmp_path / "recording")}


@pytest.mark.both_engines
@pytest.mark.parametrize(
    "name",
    ["llama", "moe", "sliding-window", pytest.param("mamba2-hybrid", marks=pytest.mark.slow)],
)
def test_replay_gives_real_prefills_tokens(name, tiny, tmp_path):
    assert_replay_equals_prefill(tiny(name), flags_for(name, *CHUNKED), PROMPTS, tmp_path)


@pytest.mark.both_engines
@pytest.mark.slow
@pytest.mark.very_slow
def test_replay_gives_real_prefills_tokens_with_real_weights(tmp_path):
    assert_replay_equals_prefill(
        SMOLLM, SMOLLM_FLAGS + CHUNKED, PROMPTS[1:], tmp_path, ["constant"]
    )


def run_with_spawned_workers(*arguments):
    """A spawned worker inherits nothing, so it has to find the connector and the plugin itself."""
    from vllm.utils.system_utils import get_mp_context
    from vllm.v1.executor import multiproc_executor

    multiproc_executor.get_mp_context = get_mp_context
    return record_and_run(*arguments)


def run_traced(*arguments):
    del os.environ["TORCHDYNAMO_DISABLE"]
    return record_and_run(*arguments)


@pytest.mark.both_engines
@pytest.mark.parametrize(
    ("parallel", "run"),
    [
        pytest.param(["-tp", "2"], record_and_run, id="tensor", marks=pytest.mark.latest_only),
        pytest.param(
            ["-tp", "2"],
            run_with_spawned_workers,
            id="spawned",
            marks=[pytest.mark.slow, pytest.mark.very_slow],
        ),
        pytest.param(PIPELINE, run_traced, id="pipeline"),
    ],
)
def test_every_strategy_runs_on_two_ranks(parallel, run, tiny, tmp_path):
    flags = flags_for("llama", *CHUNKED, *parallel)
    others = "constant", "random", "outliers"
    _, replayed, *_ = assert_replay_equals_prefill(
        tiny("llama"), flags, PROMPTS, tmp_path, others, run=run
    )
    manifest = RecordingReader(tmp_path / "recording").manifest
    assert len(manifest.ranks) == 2
    layers = [layer for rank in manifest.ranks for layer in rank.values()]
    recorded = sum(layer.bytes_for(len(prompt)) for layer in layers for prompt in PROMPTS)
    assert replayed.counts["bytes_written"] == recorded


def decode_and_then_replay(model, flags, prompt, path):
    """A real decode, and what follows its first token after a replay and after a random fill."""
    from tests.support.driver import started

    with started(model, flags) as engine:
        real = engine.run("prefill", [prompt], 9)
        longer = [prompt + real.token_ids[0][:1]]
        return real, engine.run(engine.record(longer, path), longer), engine.run("random", longer)


@pytest.mark.parametrize(
    "name",
    ["mla", "conv-hybrid", "linear-attention-hybrid", pytest.param("llama", marks=NEEDS_FP8)],
)
def test_replay_continues_as_decode_does(name, tiny, tmp_path):
    """In bfloat16, or with an fp8 cache, prefill and decode can disagree even without a fill."""
    flags = flags_for(name, *FP8 * (name == "llama"))
    real, replayed, random = in_process(
        decode_and_then_replay, tiny(name), flags, prompt_of(128), tmp_path / "recording"
    )
    assert replayed.token_ids == [real.token_ids[0][1:]] != random.token_ids
    assert replayed.prefilled_tokens == random.prefilled_tokens == 0


@pytest.mark.parametrize(
    "on_preempt", ["recompute", pytest.param("refill", marks=pytest.mark.both_engines)]
)
def test_output_stays_exact_through_preemption(on_preempt, tiny, tmp_path):
    prompts = [prompt_of(60, seed) for seed in range(3)]
    tight = flags_for("llama", "--num-gpu-blocks-override", "8", "--max-model-len", "128")
    if on_preempt == "refill":
        transfer = {"kv_connector": "KVFillConnector", "kv_role": "kv_both"}
        transfer["kv_connector_extra_config"] = {"on_preempt": on_preempt}
        tight += ["--kv-transfer-config", json.dumps(transfer)]
    real, replayed, random = in_process(
        record_and_run, tiny("llama"), tight, prompts, tmp_path / "recording", ["random"], 50
    )
    assert replayed.token_ids == real.token_ids
    assert replayed.counts[f"{on_preempt}s"] == replayed.preemptions > 0
    assert random.counts[f"{on_preempt}s"] == random.preemptions
    assert ("tokens_computed" in random.counts) == (on_preempt == "recompute")


@pytest.mark.both_engines
def test_a_recording_follows_its_weights_and_not_their_path(tiny, tmp_path):
    replay = {"strategy": record(tiny("llama"), flags_for("llama"), PROMPTS[-1:], tmp_path)}
    moved = shutil.copytree(tiny("llama"), tmp_path / "moved")
    prompts = [PROMPTS[-1][:200], PROMPTS[-1], prompt_of(4000)]
    outputs = in_process(generate, moved, replay, prompts, block_size=32, max_num_seqs=1)
    assert [(each["fidelity"], each["tokens_filled"]) for *_, each in outputs] == [
        ("exact", 199),
        ("exact", 332 - 192),  # on top of the first one's blocks
        ("stitched", 3999),
    ]
    (real,) = in_process(runs, moved, flags_for("llama"), [("prefill", prompts[:2])])
    assert [tokens for tokens, *_ in outputs[:2]] == real.token_ids
    with pytest.raises(
        KVFillError, match=r"model_weights is '\w+' in the recording and '\w+' here"
    ):
        in_process(generate, tiny("llama", seed=1), replay, prompts, block_size=32)


def test_no_stale_byte_reaches_a_file(tiny, tmp_path):
    """With so few blocks, the short prompt gets one that the long prompt has used."""
    flags = flags_for("llama", "--num-gpu-blocks-override", "4", "--max-model-len", "96")
    files = []
    for name, prompts in {"after": [prompt_of(95), [5, 6, 7]], "alone": [[5, 6, 7]]}.items():
        (tmp_path / name).mkdir()
        path = record(tiny("llama"), flags, prompts, tmp_path / name)["path"]
        files.append(RecordingReader(tmp_path / path).manifest.prompts[-1].files)
    assert files[0] == files[1]


@pytest.mark.both_engines
@pytest.mark.skipif(torch.cuda.is_available(), reason="it was recorded by the CPU backend")
def test_a_recording_of_format_1_still_replays():
    folder = ROOT / "tests/data/format-1"
    lines = (folder / "prompts.jsonl").read_text().splitlines()
    prompts = [json.loads(line)["prompt_token_ids"] for line in lines]
    replay = {"name": "replay", "path": str(folder / "recording")}
    jobs = [("prefill", prompts), (replay, prompts), ("random", prompts)]
    real, replayed, random = in_process(runs, folder / "model", flags_for("format-1"), jobs)
    assert replayed.token_ids == real.token_ids != random.token_ids
    assert replayed.fidelities == {"exact"}
