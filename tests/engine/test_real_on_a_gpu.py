"""`real` in `make gpu-check`. Without a GPU a dense model stands in, to rehearse the test."""

import json
import shutil

import pytest
import torch

from tests.support.fixtures import CONFIGS
from tests.support.processes import kvfill
from tests.support.servers import serving
from tests.support.tokens import prompt_of

pytestmark = [pytest.mark.engine, pytest.mark.very_slow]

ON_GPU = torch.cuda.is_available()
FILLS = {"prefill": None, "real": "stitched", "random": "synthetic", "constant": "synthetic"}


def test_a_server_makes_its_own_starter(tiny, tmp_path):
    flags = "--skip-tokenizer-init", *("--attention-backend", "TRITON_ATTN") * ON_GPU
    with serving(tiny("moe"), {}, tmp_path, *flags, KVFILL_CACHE=str(tmp_path)) as server:

        def complete(prompt, **params):
            body = {"max_tokens": 8, "temperature": 0, "return_token_ids": True}
            done = server.complete(prompt=prompt, kv_transfer_params={"kvfill": params}, **body)
            return done["kv_transfer_params"]["kvfill"], done["choices"][0]["token_ids"]

        stitched, _ = complete(prompt_of(1000), passages=True)
        passage = stitched["passages"]["tokens"][0]
        exact, replayed = complete(passage)
        _, prefilled = complete(passage, uncached_prompt_tokens=len(passage))
    assert (stitched["fidelity"], exact["fidelity"]) == ("stitched", "exact")
    assert replayed == prefilled


def test_a_sparse_model_under_constant_random_real_and_a_real_prefill(tmp_path, monkeypatch):
    """The indexer picks 2048 tokens, so the context is longer."""
    monkeypatch.setenv("KVFILL_CACHE", str(tmp_path / "cache"))
    config = CONFIGS.with_name("sparse-model.json") if ON_GPU else CONFIGS / "moe.json"
    (tmp_path / "model").mkdir()
    shutil.copy(config, tmp_path / "model/config.json")
    context = 4096 if ON_GPU else 512
    done = kvfill(
        *("compare", tmp_path / "model", *(f"--strategy={name}" for name in [*FILLS][1:])),
        *("--repeats", 2, "--output-len", 16),
        *("--context", context, "--count", 2, "--json", tmp_path / "result.json"),
        *("--load-format", "dummy", "--skip-tokenizer-init", "--enforce-eager"),
        *("--max-model-len", context + 512, "--kv-cache-memory-bytes", "1G"),
    )
    assert done.code == 0, done.err
    runs = json.loads((tmp_path / "result.json").read_text())["runs"]
    assert {name: run["fidelity"] for name, run in runs.items()} == FILLS
    assert [run["non_finite_logits"] for run in runs.values()] == [0] * len(FILLS)
