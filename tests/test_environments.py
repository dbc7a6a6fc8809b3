"""What the Makefile and the tests do on a machine with GPUs."""

import subprocess
import sys

import pytest
import torch

from tests.support.processes import ROOT, skip_without_enough_gpus


def test_an_old_driver_is_named_before_anything_is_installed(tmp_path):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 570.86.15\necho 570.86.15\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    command = [sys.executable, ROOT / "scripts/make_env.py", "gpu", "0.36.0", tmp_path / "env"]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": str(tmp_path)})
    assert (done.returncode, (tmp_path / "env").exists()) == (1, False)
    assert "driver 580 or newer, and this machine has 570.86.15" in done.stderr


def test_a_test_with_more_ranks_than_gpus_skips(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    skip_without_enough_gpus(["bench", "-tp", 2])
    with pytest.raises(pytest.skip.Exception, match="4 GPUs"):
        skip_without_enough_gpus(["bench", "-tp", 2, "--data-parallel-size", "2"])
