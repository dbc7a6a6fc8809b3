"""The winner's `vllm serve` line, as a shell and then vLLM read it."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from kvfill.errors import KVFillError
from kvfill.measure.config import Override
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.results.serve_line import serve_line

NIXL = {"kv_connector": "NixlConnector", "kv_role": "kv_both"}
OURS = {"kv_connector": "KVFillConnector", "kv_role": "kv_both"}


@pytest.fixture
def served(tiny, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.chdir(tmp_path)

    def served(words, overrides=(), fitted=None):
        flags = EngineFlags(
            str(tiny("llama")), ["--skip-tokenizer-init", *words], overrides=overrides
        )
        flags.set_sweep_defaults()
        args, note = flags.serve_args(fitted or flags.model_config.max_model_len)
        return [word for word in args if word != "--skip-tokenizer-init"], note

    return served


def pasted(args, **variables):
    script = f"vllm() {{ printf '%s\\0' \"${{@:3}}\"; }}; {serve_line(args)}"
    done = subprocess.run(
        ["/bin/bash", "-c", script], env=variables, capture_output=True, text=True
    )
    return done.stdout.split("\0")[:-1] if done.returncode == 0 else None


def test_it_is_the_users_own_line_with_the_winners_flags(served):
    own = shlex.split("--host 0.0.0.0 --port 9 --api-key k1 k2 --tool-call-parser hermes")
    own += ["--served-model-name", "two  spaces $HOME\n'", "--kv-transfer-config", json.dumps(NIXL)]
    args, note = served([*own, "--seed", "1"], [Override("seed", ["2"])])
    assert (note, {"k1", "k2"} & set(args)) == (None, set())
    assert pasted(args, VLLM_API_KEY="k1", VLLM_API_KEY_2="k2") == [*own, "--seed", "2"]
    assert pasted(args) is None  # With an empty key the server would admit everyone.


def test_a_file_stands_for_its_flags_and_keeps_its_key(served):
    Path("serve.yaml").write_text("api-key: k1\nmax-num-seqs: 8\nport: 9\n")
    args, _ = served(["--config", "serve.yaml"], [Override("max_num_seqs", None)])
    assert pasted(args, VLLM_API_KEY="new") == ["--api-key", "new", "--port", "9"]


def test_a_secret_inside_json_is_a_variable_too(served):
    extra = {"url": "redis://me:hunter2@host", "s3_secret_access_key": "hunter2", "max_token": "5"}
    words = ["--kv-transfer-config", json.dumps(NIXL | {"kv_connector_extra_config": extra})]
    args, _ = served(words)
    assert "hunter2" not in str(args)
    assert pasted(args, URL_PASSWORD="hunter2", S3_SECRET_ACCESS_KEY="hunter2") == words


def test_a_flag_is_added_only_where_the_server_needs_it_and_that_is_said(served):
    args, note = served([], fitted=64)
    assert (args[1:], "--max-model-len is added" in note) == (["--max-model-len", "auto"], True)
    assert served(["--max-model-len", "64"], fitted=64)[1] is None


def test_the_filling_connector_is_never_served(served):
    def multi(*children):
        extra = {"kv_connector_extra_config": {"connectors": list(children)}}
        return [
            "--kv-transfer-config",
            json.dumps(OURS | {"kv_connector": "MultiConnector"} | extra),
        ]

    args, note = served(["--kv-transfer-config", json.dumps(OURS)])
    assert (args[1:], "is left out" in note) == ([], True)
    assert served(multi(OURS, NIXL))[0][1:] == multi(NIXL)


def test_a_flag_cannot_be_varied_under_two_names(served):
    varied = [Override(name, ["1"], is_varied=True) for name in ("tp", "tensor-parallel-size")]
    with pytest.raises(KVFillError, match="varied twice"):
        served([], varied)
