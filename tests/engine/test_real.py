"""A plain `vllm serve` makes its own real KV."""

import json
import os
import signal
import time
from http.client import HTTPException
from pathlib import Path

import pytest
import torch

from kvfill.measure import BenchConfig
from kvfill.measure.progress import ignore
from kvfill.measure.sweep.job import run_bench
from kvfill.plugins import Recording
from tests.support import drafters
from tests.support.engines import flags_for
from tests.support.installed import INTERPRETED, LATEST
from tests.support.processes import kvfill
from tests.support.servers import serving
from tests.support.tokens import prompt_of

pytestmark = pytest.mark.engine

SMALL = {"strategy": {"name": "real", "passages": 2, "passage_tokens": 24 if INTERPRETED else 72}}
QUIRKS = "--worker-extension-cls", "tests.support.cache_folders.Extension"


def receipt_of(server, length=200, **params):
    body = {"kv_transfer_params": {"kvfill": params}} if params else {}
    return server.complete(prompt=prompt_of(length), max_tokens=2, **body)["kv_transfer_params"][
        "kvfill"
    ]


def assert_stitches(server):
    receipt = receipt_of(server)
    assert (receipt["strategy"], receipt["fidelity"], receipt["tokens_filled"]) == (
        "real",
        "stitched",
        199,
    )


@pytest.mark.slow
def test_the_connectors_name_and_role_are_enough_and_the_keys_are_those_of_record(tiny, tmp_path):
    cache = str(tmp_path / "cache")
    with serving(tiny("moe"), {}, tmp_path, "--skip-tokenizer-init", KVFILL_CACHE=cache) as server:
        assert_stitches(server)
        metrics = server.metrics()
        assert (metrics["request_success"], metrics["generation_tokens"]) == (1, 2)
        assert (metrics["prompt_tokens"], metrics["tokens_computed"]) == (200, 0)
        assert "real KV took" in server.log.read_text()
        tail = receipt_of(server, 400, uncached_prompt_tokens=100)
        assert (tail["tokens_filled"], tail["tokens_computed"]) == (300, 99)
        assert (
            "uncached_prompt_tokens" in receipt_of(server, uncached_prompt_tokens="many")["error"]
        )
        sweep = {"contexts": [700], "batches": [3], "output_len": 16, "repeats": 1}
        result = run_bench(BenchConfig(url=server.url, strategy="real", **sweep), ignore)
    assert result.points[0].fidelity == "stitched"
    assert "other_text" not in [caveat.kind for caveat in result.caveats]

    done = kvfill("record", tiny("moe"), "--out", tmp_path / "recorded", *flags_for("moe"))
    assert done.code == 0, done.err
    (folder,) = (tmp_path / "cache").glob("starters/*/")
    ours, theirs = Recording(folder), Recording(tmp_path / "recorded")
    assert (len(ours.prompts), list(ours.prompts)) == (32, list(theirs.prompts))
    for layer in ours.layers:
        for prompt in (0, 31):
            assert torch.equal(ours.values(prompt, layer.name), theirs.values(prompt, layer.name))


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        # The CPU build's pipeline stages work only when they are traced.
        pytest.param("moe", "-pp 2", marks=[pytest.mark.latest_only, pytest.mark.slow]),
        pytest.param(
            "mamba2-hybrid",
            "--skip-tokenizer-init" + " --enable-prefix-caching" * LATEST,
            marks=[pytest.mark.both_engines, pytest.mark.slow],
        ),
        pytest.param(
            "moe",
            "-dp 2 --enable-expert-parallel",
            marks=[pytest.mark.latest_only, pytest.mark.slow],
        ),
    ],
)
def test_its_first_request_is_stitched(name, flags, tiny, tmp_path):
    with serving(tiny(name), SMALL, tmp_path, *flags.split(), KVFILL_CACHE=str(tmp_path)) as server:
        assert_stitches(server)
        passages = receipt_of(server, passages=True)["passages"]["tokens"]
        exact = server.complete(
            prompt=passages[0], max_tokens=6, temperature=0, return_token_ids=True
        )
        params = {"kvfill": {"uncached_prompt_tokens": 9999}}
        real = server.complete(
            prompt=passages[0],
            max_tokens=6,
            temperature=0,
            return_token_ids=True,
            kv_transfer_params=params,
            cache_salt="apart",
        )
    assert exact["kv_transfer_params"]["kvfill"]["fidelity"] == "exact"
    assert exact["choices"][0]["token_ids"] == real["choices"][0]["token_ids"]
    assert len(list(tmp_path.glob("starters/*/"))) == 1


@pytest.mark.latest_only
def test_with_eagle3_the_drafters_layer_is_in_the_starter(tiny, tmp_path):
    _, speculation = drafters.eagle3(tiny("llama"), tmp_path / "eagle3")
    speculation = json.dumps(speculation | {"num_speculative_tokens": 2})
    with serving(
        tiny("llama"), SMALL, tmp_path, "-sc", speculation, KVFILL_CACHE=str(tmp_path)
    ) as server:
        assert_stitches(server)
        assert server.metrics()["spec_decode_num_drafts"] <= 2
    layers = json.loads((tiny("llama") / "config.json").read_text())["num_hidden_layers"]
    assert len(Recording(*tmp_path.glob("starters/*/")).layers) == layers + 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["moe", "mla"])
def test_workers_need_share_no_folder_and_the_next_start_is_quick(name, tiny, tmp_path):
    flags = *QUIRKS, "-tp", "2", "--skip-tokenizer-init", *flags_for(name)[-4:]
    for is_first in (True, False)[: 1 + (name == "moe")]:
        with serving(tiny(name), SMALL, tmp_path, *flags, CACHE_OF_EACH=str(tmp_path)) as server:
            assert_stitches(server)
            assert ("making real KV" in server.log.read_text()) == is_first
    assert [len(list(tmp_path.glob(f"rank{rank}/starters/*/pages/*"))) for rank in (0, 1)] == [2, 2]


@pytest.mark.slow
def test_a_cache_folder_that_cannot_be_written_is_done_without(tiny, tmp_path):
    with serving(
        tiny("moe"), SMALL, tmp_path, KVFILL_CACHE="/proc/kvfill", TMPDIR=str(tmp_path)
    ) as server:
        assert_stitches(server)
        assert "cannot keep it" in server.log.read_text()


@pytest.mark.slow
def test_a_kill_in_the_middle_leaves_nothing_in_the_way(tiny, tmp_path):
    cache = {"KVFILL_CACHE": str(tmp_path / "cache")}
    with serving(tiny("moe"), SMALL, tmp_path, *QUIRKS, HANGS_AT_PROMPT="3", **cache) as server:
        while len(list(tmp_path.glob("cache/starters/*/*.safetensors"))) < 2:
            time.sleep(0.1)
        os.killpg(server.process.pid, signal.SIGKILL)
    with serving(tiny("moe"), SMALL, tmp_path, **cache) as server:
        assert_stitches(server)
    assert len(list(tmp_path.glob("cache/starters/*/"))) == 1


@pytest.mark.slow
def test_a_server_that_cannot_make_it_says_why_and_serves_nothing(tiny, tmp_path):
    quirks = {"FAILS_AT_PROMPT": "1", "KVFILL_CACHE": str(tmp_path)}
    with (
        pytest.raises((AssertionError, OSError, HTTPException)) as refusal,
        serving(tiny("moe"), SMALL, tmp_path, *QUIRKS, **quirks) as server,
    ):
        receipt_of(server)
    assert refusal.type is not TimeoutError
    said = Path(tmp_path / "server.log").read_text()
    assert "real KV could not be made: No space left on device" in said
    assert '"strategy": "random"' in said
