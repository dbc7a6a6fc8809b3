import json
import shutil

import pytest
import safetensors.torch
import torch

from kvfill.cli.main import main
from kvfill.core.recording import checkpoint
from tests.support.recordings import write_recording


def fingerprint_of(folder, tensors):
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    return checkpoint.fingerprint(folder)


@pytest.mark.parametrize("at", [1024, 33_333, -1])
def test_any_value_of_a_small_checkpoint_counts(at, tmp_path):
    tensors = {"a": torch.zeros(100_000), "b": torch.zeros(10)}
    before = fingerprint_of(tmp_path, tensors)
    tensors["a"][at] = 1
    after = fingerprint_of(tmp_path, tensors)
    assert (after.beginnings, after.throughout == before.throughout) == (before.beginnings, False)


@pytest.mark.parametrize("rows", [slice(-1, None), slice(-300, -100), slice(5000, 6000)])
def test_in_a_large_one_the_reads_are_bounded_and_find_changed_embeddings(
    rows, tmp_path, monkeypatch
):
    monkeypatch.setattr(checkpoint, "SAMPLED_TENSORS", 4)
    monkeypatch.setattr(checkpoint, "SPREAD_SAMPLES", 512)
    read, sizes = checkpoint._read, []
    monkeypatch.setattr(
        checkpoint, "_read", lambda *args: sizes.append(len(args[1])) or read(*args)
    )
    tensors = {f"expert{index}": torch.zeros(8) for index in range(99)}
    tensors["model.embed"] = torch.zeros(10_000, 256)
    before = fingerprint_of(tmp_path, tensors)
    assert sum(sizes) < 100
    tensors["model.embed"][rows] = 1
    assert fingerprint_of(tmp_path, tensors).throughout != before.throughout


def test_check_compares_a_local_model_with_the_recording(tmp_path, capsys):
    model = tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text('{"rope_theta": 1}')
    weights = fingerprint_of(model, {"a": torch.zeros(2000)})
    identity = {"model_weights": weights.beginnings, "model_weights_throughout": weights.throughout}
    folder = write_recording(
        tmp_path / "r", [[1, 2]], identity=identity | {"model_config": {"rope_theta": 1}}
    )

    def check(model):
        extra = {"strategy": {"name": "replay", "path": str(folder)}}
        main(["check", json.dumps({"model": str(model), "kv-transfer-config": extra})])
        return capsys.readouterr().err

    assert check(shutil.copytree(model, tmp_path / "moved")) == ""
    (model / "config.json").write_text('{"rope_theta": 2}')
    assert "model_config.rope_theta is 1 in the recording and 2 here" in check(model)
    fingerprint_of(model, {"a": torch.arange(2000).eq(1999).float()})
    assert "model_weights_throughout is" in check(model)
