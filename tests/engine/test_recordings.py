"""What a recording can be trusted for, on real engines."""

import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch

from kvfill.cli.main import main
from kvfill.errors import KVFillError
from kvfill.plugins import Recording
from tests.engine.test_serve import serving
from tests.support.engines import flags_for, record_and_run, runs, write_prompts
from tests.support.processes import in_process, kvfill
from tests.support.recordings import rewrite_as_format_1
from tests.support.reference import assert_values_are_transformers
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine

PROMPTS = [prompt_of(length, length) for length in (150, 97, 65, 200)]
FLAGS = flags_for("llama")


def replay_of(folder):
    return {"name": "replay", "path": str(folder)}


@pytest.fixture(scope="module")
def recorded(tiny, tmp_path_factory):
    """A recording at TP 1 with blocks of 32, and the tokens of a real prefill."""
    folder = tmp_path_factory.mktemp("recording")
    real, _ = in_process(record_and_run, tiny("llama"), FLAGS, PROMPTS, folder, [], 8)
    return folder, real.token_ids


@pytest.mark.both_engines
def test_its_values_are_the_kv_that_transformers_computes(recorded, tiny):
    assert_values_are_transformers(Recording(recorded[0]), tiny("llama"))


def test_another_config_file_is_refused(recorded, tiny, tmp_path):
    config = json.loads((tiny("llama") / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] = 500.0
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = [*FLAGS, "--hf-config-path", str(tmp_path)]
    with pytest.raises(KVFillError, match=r"rope_theta is [\d.]+ in the recording and 500.0 here"):
        in_process(runs, tiny("llama"), flags, [(replay_of(recorded[0]), PROMPTS)])


def test_a_change_at_the_end_of_a_tensor_is_refused(recorded, tiny, tmp_path):
    model = shutil.copytree(tiny("llama"), tmp_path / "model")
    weights = safetensors.torch.load_file(tiny("llama") / "model.safetensors")
    weights["model.embed_tokens.weight"][400] += 1
    safetensors.torch.save_file(weights, model / "model.safetensors", {"format": "pt"})
    with pytest.raises(KVFillError, match="engine: model_weights_throughout is"):
        in_process(runs, model, FLAGS, [(replay_of(recorded[0]), PROMPTS)])


def test_other_rotary_factors_are_refused_or_else_called_out_by_compare(tiny, tmp_path):
    model, folder = tiny("longrope"), tmp_path / "recording"
    prompts = ["--prompts", write_prompts(tmp_path / "prompts.jsonl", PROMPTS)]
    done = kvfill("record", model, *prompts, "--out", folder, *FLAGS, "--max-model-len", "512")
    assert "Its replay agrees with a real prefill" in done.out, done.err
    long = [*FLAGS, "--max-model-len", "4096"]
    with pytest.raises(KVFillError, match=r"long_rope is False in the recording and True here"):
        in_process(runs, model, long, [(replay_of(folder), PROMPTS)])
    # The other way round, with the length that `bench` chooses by itself.
    in_process(record_and_run, model, long, PROMPTS[:1], tmp_path / "long", [], 2)
    done = kvfill("bench", model, "--strategy", json.dumps(replay_of(tmp_path / "long")), *FLAGS)
    assert done.code == 1
    assert "and False here. Give a --max-model-len above" in done.err

    rewrite_as_format_1(folder, {})
    timing = ["--output-len", "8", "--repeats", "2", "--tolerance", "1e6", "--strategy", "replay"]
    out = tmp_path / "out.json"
    done = kvfill("compare", model, *prompts, "--recording", folder, *timing, "--json", out, *long)
    result = json.loads(out.read_text())
    replay = result["runs"]["replay"]
    assert (replay["fidelity"], replay["agrees_with_prefill"]) == ("exact", False)
    assert result["recommended"] is None
    assert "replay IS NOT EXACT" in done.out
    assert any("unchecked" in warning and "LongRoPE" in warning for warning in result["warnings"])


def save_pages_a_token_late():
    from kvfill.core.recording.page_file import PageFileWriter

    write = PageFileWriter.write
    PageFileWriter.write = lambda self, name, at, pages: write(self, name, at, pages.roll(1, 2))


def test_record_fails_if_its_own_replay_is_not_exact(tiny, tmp_path):
    file = write_prompts(tmp_path / "prompts.jsonl", PROMPTS[:1])
    command = ["record", tiny("llama"), "--prompts", file, "--out", tmp_path / "out", *FLAGS]
    done = kvfill(*command, before=save_pages_a_token_late)
    assert done.code == 1
    assert "The recording IS NOT EXACT" in done.err


def replay_and_record(model, flags, replay, folder):
    from tests.support.driver import started

    with started(model, flags) as engine:
        engine.record(PROMPTS, folder)
        return engine.run("prefill", PROMPTS), engine.run(replay, PROMPTS)


def test_a_converted_recording_is_exact_at_another_size_and_back(recorded, tiny, tmp_path):
    def convert(source, out, tp, block):
        sizes = ["--tensor-parallel-size", tp, "--kernel-block-size", block]
        assert main(["convert", str(source), "--out", str(tmp_path / out), *sizes]) == 0
        return replay_of(tmp_path / out)

    there = convert(recorded[0], "there", "2", "64")
    flags = [*FLAGS, "-tp", "2", "--block-size", "64"]
    real, replayed = in_process(replay_and_record, tiny("llama"), flags, there, tmp_path / "tp2")
    assert (replayed.token_ids, replayed.prefilled_tokens) == (real.token_ids, 0)
    assert_values_are_transformers(Recording(tmp_path / "tp2"), tiny("llama"))

    back = convert(tmp_path / "tp2", "back", "1", "32")
    other_cache = [*FLAGS, "--kv-cache-memory-bytes", "8M", "--max-model-len", "1000"]
    (replayed,) = in_process(runs, tiny("llama"), other_cache, [(back, PROMPTS)])
    assert (replayed.token_ids, replayed.fidelities) == (recorded[1], {"exact"})


def one_more_turn(model, flags, folder, prompts):
    from tests.support.driver import started

    with started(model, flags) as engine:
        replay = engine.record(PROMPTS[:2], folder)
        return engine.run("prefill", prompts), engine.run(replay, prompts)


@pytest.mark.parametrize(
    "name",
    [pytest.param("sliding-window", marks=pytest.mark.both_engines), "mamba2-hybrid"],
)
def test_a_prompt_that_extends_a_recorded_one_gives_real_prefills_tokens(name, tiny, tmp_path):
    longer = [PROMPTS[0] + prompt_of(40), PROMPTS[1] + prompt_of(3)]
    real, replayed = in_process(one_more_turn, tiny(name), flags_for(name), tmp_path, longer)
    assert replayed.token_ids == real.token_ids
    assert (replayed.prefilled_tokens, replayed.fidelities) == (43, {"exact"})


def test_a_server_outlives_changes_to_its_recording_and_calls_no_wrong_answer_exact(
    recorded, tiny, tmp_path
):
    folder = shutil.copytree(recorded[0], tmp_path / "recording")
    manifest = json.loads((folder / "manifest.json").read_text())
    files = [folder / prompt["files"][0]["path"] for prompt in manifest["prompts"]]
    changes = [
        lambda: files[0].write_bytes(torch.ones(files[0].stat().st_size // 4).numpy().tobytes()),
        lambda: os.truncate(files[1], 0),
        lambda: shutil.copyfile(files[3], files[2]),
    ]
    with serving(tiny("llama"), {"strategy": replay_of(folder)}, tmp_path) as server:

        def ask(number):
            if number % 40 == 30 and changes:
                time.sleep(0.01 * (number % 3))
                changes.pop()()
            body = {"max_tokens": 8, "temperature": 0, "return_token_ids": True}
            answer = server.complete(prompt=PROMPTS[number % 4], **body)
            assert answer["choices"][0]["token_ids"] == recorded[1][number % 4]
            return answer["kv_transfer_params"]["kvfill"]

        with ThreadPoolExecutor(8) as pool:
            receipts = list(pool.map(ask, range(160)))
        metrics = server.metrics()
    assert [receipt["fidelity"] for receipt in receipts[:4]] == ["exact"] * 4
    assert [receipt["not_filled"] for receipt in receipts[-4:]] == ["recording_changed"] * 3 + [
        None
    ]
    changed = sum(receipt["not_filled"] == "recording_changed" for receipt in receipts)
    assert metrics["requests_not_filled:recording_changed"] == changed
    assert all(f"{file} has changed" in server.log.read_text() for file in files[:3])
