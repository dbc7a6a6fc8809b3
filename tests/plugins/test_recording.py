"""The public reader, and the conformance kit on a strategy that needs a recording."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvfill.plugins import BankStrategy, Recording, StrategyOptions
from kvfill.plugins.testing import StrategyConformance
from kvfill.strategies.replay import Replay
from tests.support.recordings import layer_record, write_recording
from tests.support.reference import assert_values_are_transformers

FORMAT_1 = Path(__file__).parents[1] / "data/format-1"


class FirstPages(BankStrategy):
    name = "first-pages"

    class Options(StrategyOptions):
        path: str

    def bank(self, layer):
        values = Recording(self.options.path).values(0, layer.name)
        if layer.kind == "state":
            return values[None]
        return values[torch.arange(layer.shape[0]) % len(values)][None]

    def pick(self, layers, pages):
        return torch.zeros(len(layers), len(pages), dtype=torch.int64)


class TestAStrategyOnRecordedValues(StrategyConformance):
    strategy = FirstPages
    recording = FORMAT_1 / "recording"
    options = {"path": str(recording)}


class TestReplayOnItsRecording(TestAStrategyOnRecordedValues):
    strategy = Replay


def test_values_are_the_kv_that_transformers_computes():
    recording = Recording(FORMAT_1 / "recording")
    assert [len(prompt) for prompt in recording.prompts] == [40, 33]
    assert recording.prompts[:1] == [recording.prompts[0]]
    assert_values_are_transformers(recording, FORMAT_1 / "model")


def test_it_needs_no_vllm():
    path = str(FORMAT_1 / "recording")
    code = f"""
import sys
sys.modules["vllm"] = None
from kvfill.plugins import Recording
recording = Recording({path!r})
print(list(recording.values(1, recording.layers[0].name).shape))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == f"{list(Recording(path).layers[0].shape)}\n"


@pytest.mark.parametrize(
    ("name", "message"), [("layer", "layer are packed in a way"), ("other", "has no layer 'other'")]
)
def test_what_cannot_be_read_is_named(name, message, tmp_path):
    write_recording(tmp_path, [[1, 2]], [{"layer": layer_record()}])
    with pytest.raises(ValueError, match=message):
        Recording(tmp_path).values(0, name)
