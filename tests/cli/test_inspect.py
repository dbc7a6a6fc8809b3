"""`kvfill inspect`, on the recording of format 1 that every release must open. Never remake it."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from kvfill.cli.main import main
from tests.support.processes import kvfill_without

FORMAT_1 = Path(__file__).parents[1] / "data/format-1/recording"


def test_format_1_opens_whole_without_vllm(tmp_path):
    done = kvfill_without(["vllm"], tmp_path, "inspect", FORMAT_1, "--verify", "--json")
    shown = json.loads(done.stdout)
    assert (shown["format_version"], shown["verified"]) == (1, True)
    assert [prompt["tokens"] for prompt in shown["prompts"]] == [40, 33]
    files = sorted(FORMAT_1.glob("pages/*"))
    assert shown["bytes"] == sum(file.stat().st_size for file in files)
    assert len(shown["layers"]) == 3
    for layer in shown["layers"]:
        pages = [safetensors.torch.load_file(file)[layer["name"]] for file in files]
        values = torch.cat(pages).view(torch.float32).flatten()
        values = values[values != 0]  # the end of a last page
        assert layer["statistics"]["sampled"] == len(values)
        assert layer["statistics"]["std"] == pytest.approx(values.std().item(), rel=1e-4)


def test_verify_finds_what_a_plain_look_does_not(tmp_path, capsys):
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    file = next(folder.glob("pages/*"))
    file.write_bytes(file.read_bytes()[:-1] + b"\1")
    assert main(["inspect", str(folder)]) == 0
    shown = capsys.readouterr().out
    assert "Prompts: 2, of 33 to 40 tokens" in shown
    assert "backend CPU_ATTN" in shown
    assert main(["inspect", str(folder), "--verify"]) == 1
    assert f"{file.name} fails its checksum" in capsys.readouterr().err
