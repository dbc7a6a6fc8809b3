"""Stitched KV against what the engine itself computes at the same positions."""

import importlib.util
import json
import os
import sys
from functools import partial
from pathlib import Path
from unittest.mock import NonCallableMagicMock

import pytest
import torch

from kvfill.core.recording.reader import RecordingReader
from kvfill.measure import BenchConfig, load
from kvfill.measure.progress import ignore
from kvfill.measure.sweep.job import run_bench
from tests.support import drafters
from tests.support.engines import NGRAM, flags_for, write_prompts
from tests.support.installed import INTERPRETED
from tests.support.processes import ROOT, in_process, kvfill
from tests.support.servers import serving
from tests.support.stitched import passages_of, stitching_of
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine

# Whole blocks, and the token that the engine decodes.
CONTEXT = (256 if INTERPRETED else 1920) + 1
SMALL_STARTER = {"passages": 3, "passage_tokens": 40}


def rope(**parameters):
    return {"rope_parameters": {"rope_theta": 10000.0, **parameters}}


SCALED = {"factor": 8.0, "original_max_position_embeddings": 512}
GPT_J = {"model_type": "cohere", "architectures": ["CohereForCausalLM"]}
NO_ROPE = {"model_type": "exaone4", "architectures": ["Exaone4ForCausalLM"], "sliding_window": 128}
# The model, changes to its config, more flags, and the layers that follow each of its rules.
VARIANTS = {
    "plain": ("llama", {}, [], [4]),
    "linear": ("llama", rope(rope_type="linear", factor=4.0), [], [4]),
    "dynamic": ("llama", rope(rope_type="dynamic", factor=4.0), [], [4]),
    "yarn": ("llama", rope(rope_type="yarn", **SCALED), [], [4]),
    "llama3": (
        "llama",
        rope(rope_type="llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SCALED),
        [],
        [4],
    ),
    "long rope": ("longrope", {}, ["--max-model-len", "4096"], [4]),
    "partial": ("longrope", {"rope_scaling": None, "partial_rotary_factor": 0.5}, [], [4]),
    "neighbours": ("llama", GPT_J, [], [4]),
    "own base": ("sliding-window", {"sliding_window": 128}, [], [3, 1]),
    "a layer with none": ("llama", NO_ROPE, [], [3, 1]),
    # Its vision tower is then built on the meta device, rotary table and all.
    "no vision tower": ("vision-moe", {}, ["--language-model-only"], [2]),
    "mla": ("mla", rope(rope_type="yarn", mscale=1.0, mscale_all_dim=1.0, **SCALED), [], [2]),
}


def do_without_image_processing():
    """It needs torchvision, of which PyPI has no build for a CPU's torch. No KV depends on it."""
    from vllm.config import VllmConfig

    # With a connector, vLLM admits image embeddings, and asks the image processor for their size.
    VllmConfig._resolve_mm_embedding_inputs = lambda config: None
    if not importlib.util.find_spec("torchvision"):
        for name in ("", ".transforms", ".transforms.v2"):
            sys.modules[f"torchvision{name}"] = NonCallableMagicMock(__spec__=None)


def stitched_and_real(model, flags, path):
    """For text, and for one repeated token, whose KV is then known in every layer."""
    from tests.support.driver import started

    if "--language-model-only" in flags:
        do_without_image_processing()
    with started(model, flags) as engine:
        found = []
        for name, passage, before in (
            ("text", prompt_of(101), prompt_of(CONTEXT - 101, 1)),
            ("monotone", [77] * 101, [77] * (CONTEXT - 101)),
        ):
            engine.record([passage], path / name)
            prompt, block = before + passage, engine.config.cache_config.block_size
            columns = range((CONTEXT - 65) // block, (CONTEXT - 1) // block)
            choices = stitching_of(path / name), "prefill"
            found.append([engine.blocks_after(choice, prompt, columns) for choice in choices])
        return found


def assert_stitched_as_computed(model, flags, tmp_path, tolerance=0.002):
    text, monotone = in_process(stitched_and_real, model, flags, tmp_path)
    (first,) = (name for name in text[1] if "model.layers.0." in name)
    for name, (ours, real) in [(first, text), *((name, monotone) for name in monotone[1])]:
        assert (ours[name] - real[name]).abs().max() <= tolerance * real[name].abs().max(), name
    return [len(rule.layers) for rule in RecordingReader(tmp_path / "text").manifest.rotary]


@pytest.mark.parametrize(
    "variant",
    [pytest.param(v, marks=[pytest.mark.both_engines] * (v == "own base")) for v in VARIANTS],
)
def test_rotated_keys_equal_the_engines_own(variant, tiny, tmp_path):
    name, changes, more, expected = VARIANTS[variant]
    model, flags = tiny(name, changes=json.dumps(changes)), flags_for(name, *more)
    tolerance = 0.04 if "bfloat16" in flags else 0.002
    counts = assert_stitched_as_computed(model, flags, tmp_path, tolerance)
    assert sorted(counts, reverse=True) == expected


@pytest.mark.latest_only
def test_a_drafters_keys_are_rotated_too(tiny, tmp_path):
    model, speculation = drafters.eagle3(tiny("llama"), tmp_path / "drafter")
    speculation["num_speculative_tokens"] = 2
    flags = flags_for("llama", "--speculative-config", json.dumps(speculation))
    assert assert_stitched_as_computed(model, flags, tmp_path) == [4 + 1]


def record_and_stitch(model, flags, path):
    from tests.support.driver import started

    with started(model, flags) as engine:
        engine.record([prompt_of(70, seed) for seed in range(2)], path)
        prompts = passages_of(path, [300, 333])
        return engine.run(stitching_of(path), prompts), engine.run("random", prompts)


@pytest.mark.parametrize(
    "name", ["mamba2-hybrid", "linear-attention-hybrid", "sliding-window", "mla"]
)
def test_stitching_runs_on_two_ranks_with_every_rule_known(name, tiny, tmp_path):
    stitched, random = in_process(
        record_and_stitch, tiny(name), flags_for(name, "-tp", "2"), tmp_path
    )
    assert (stitched.fidelities, stitched.prefilled_tokens) == ({"stitched"}, 0)
    assert stitched.token_ids != random.token_ids
    manifest = RecordingReader(tmp_path).manifest
    attention = {name for name, layer in manifest.ranks[1].items() if layer.tokens_per_page}
    assert manifest.rotary_rules.keys() == attention != set()


def test_learned_positions_follow_no_rule(tiny, tmp_path):
    gpt2 = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"], "num_key_value_heads": 4}
    model = tiny("llama", changes=json.dumps(gpt2))
    in_process(record_and_stitch, model, flags_for("llama"), tmp_path)
    assert RecordingReader(tmp_path).manifest.rotary == []


def test_a_starter_is_recorded_with_no_prompts_and_a_server_stitches_it(
    tiny, tmp_path, tmp_path_factory
):
    def record(count):
        size = ["--count", count, "--context", 48, *["--data-parallel-size", 2] * (count == 3)]
        return kvfill("record", tiny("llama"), "--out", tmp_path, *size, *flags_for("llama"))

    assert "Recorded 2 prompts" in record(2).out
    assert "Recorded 1 prompt; " in record(3).out
    assert [prompt.tokens for prompt in RecordingReader(tmp_path).manifest.prompts] == [48] * 3
    extra = {"strategy": {"name": "replay", "path": str(tmp_path), "on_miss": "stitch"}}
    with serving(tiny("llama"), extra, tmp_path_factory.mktemp("server")) as server:
        sweep = {"contexts": [(500, 3000)], "batches": [3], "output_len": 16, "repeats": 1}
        result = run_bench(BenchConfig(url=server.url, recording=tmp_path, **sweep), ignore)
    assert (result.points[0].fidelity, result.points[0].prefilled_tokens) == ("stitched", 0)
    assert not any("--recording" in warning for warning in result.warnings)


def bench(model, tmp_path, *flags):
    sweep = ["--context", 200, "--batch", 3, "--repeats", 1, "--output-len", 6]
    done = kvfill("bench", model, *sweep, "--json", tmp_path / "result.json", *flags)
    assert done.code == 0, done.err
    return done, load(tmp_path / "result.json")


@pytest.mark.both_engines
def test_real_is_made_once_for_an_engine_and_again_if_it_is_damaged(tiny, tmp_path):
    auto = json.dumps({"name": "auto", **SMALL_STARTER})
    flags = flags_for("moe", "--strategy", auto)
    first, result = bench(tiny("moe"), tmp_path, *flags)
    assert "Making real KV" in first.err
    assert "The strategy is real, because the cache's values decide the routing" in " ".join(
        first.out.split()
    )
    assert (result.points[0].fidelity, result.points[0].prefilled_tokens) == ("stitched", 0)
    if not INTERPRETED:
        other_size = ["--kv-cache-memory-bytes", "32M"]
        assert "Making real KV" not in bench(tiny("moe"), tmp_path, *flags, *other_size)[0].err
        max(Path(os.environ["KVFILL_CACHE"]).glob("*/*/pages/*"), key=os.path.getmtime).write_bytes(
            b""
        )
        assert "Making real KV" in bench(tiny("moe"), tmp_path, *flags)[0].err


@pytest.mark.parametrize(
    ("name", "flags", "reason", "warning"),
    [
        ("llama", [], "random, because without experts", None),
        ("moe", ["--load-format", "dummy"], "random, because with dummy", "With dummy weights the"),
        ("moe", ["--strategy", "random"], None, "A synthetic fill can measure this model wrong"),
    ],
)
def test_where_the_fill_is_random_and_what_is_said(name, flags, reason, warning, tiny, tmp_path):
    _, result = bench(tiny(name), tmp_path, *flags_for(name, *flags))
    assert (result.provenance.strategy["name"], result.points[0].fidelity) == (
        "random",
        "synthetic",
    )
    assert (result.provenance.strategy_reason or "").startswith(reason or "")
    assert bool(result.provenance.strategy_reason) == bool(reason)
    said = [each for each in result.warnings if "dummy" in each or "synthetic" in each]
    assert [each[: len(warning)] for each in said] == [warning] * bool(warning)


@pytest.mark.parametrize("own_text", [False, True])
def test_compare_runs_real_on_its_passages_or_under_the_users_text(own_text, tiny, tmp_path):
    file = write_prompts(tmp_path / "p.jsonl", [prompt_of(400, seed) for seed in range(3)])
    done = kvfill(
        *("compare", tiny("moe"), "--strategy", json.dumps({"name": "real", **SMALL_STARTER})),
        *(["--prompts", file] if own_text else ["--context", 150, "--count", 3]),
        *("--repeats", 2, "--output-len", 8, "--json", tmp_path / "result.json"),
        *flags_for("moe", "--speculative-config", NGRAM),
    )
    assert done.code == 0, done.err
    real = load(tmp_path / "result.json").runs["real"]
    assert (real.fidelity, real.prefilled_tokens, real.uncached_prompt_tokens) == (
        "stitched",
        0,
        256 if own_text else None,
    )
    # Each of three requests or more sends a token to two different experts.
    assert 2 <= real.distinct_experts <= 16
    assert 1 <= real.hottest_expert_load <= 3 * 4
    assert real.findings[0] in " ".join(done.out.split())


def note_prompts(log):
    from vllm.v1.core.sched.scheduler import Scheduler

    add = Scheduler.add_request

    def noting(scheduler, request):
        with log.open("a") as file:
            print(json.dumps(request.prompt_token_ids), file=file)
        add(scheduler, request)

    Scheduler.add_request = noting


def test_bench_decodes_the_users_own_prompts_over_a_stitched_past(tiny, tmp_path):
    own = [prompt_of(600, seed) for seed in range(3)]
    done = kvfill(
        *(
            "bench",
            tiny("moe"),
            "--prompts",
            write_prompts(tmp_path / "p.jsonl", own),
            "--batch",
            3,
        ),
        *("--repeats", 1, "--output-len", 12, "--json", tmp_path / "r.json"),
        *flags_for("moe", "--strategy", json.dumps({"name": "auto", **SMALL_STARTER})),
        *("--max-num-batched-tokens", 128),
        before=partial(note_prompts, tmp_path / "log"),
    )
    assert done.code == 0, done.err
    result, sent = load(tmp_path / "r.json"), (tmp_path / "log").read_text().splitlines()
    (point,) = result.points
    assert sorted(map(json.loads, sent[-3:])) == sorted(own)
    assert (point.fidelity, point.prefilled_tokens, result.caveats) == ("stitched", 0, [])
    assert (result.provenance.uncached_prompt_tokens, point.timed_steps > 3) == (256, True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="it was recorded by the CPU backend")
def test_a_recording_of_format_1_is_stitched_unrotated(tmp_path):
    folder = ROOT / "tests/data/format-1"
    strategy = json.dumps(stitching_of(folder / "recording"))
    _, result = bench(folder / "model", tmp_path, *flags_for("format-1", "--strategy", strategy))
    assert "stitched" in result.points[0].fidelity
    assert any("copied unrotated" in warning for warning in result.warnings)
