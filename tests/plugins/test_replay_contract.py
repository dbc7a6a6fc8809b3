"""A third party's strategy replays and stitches, with nothing but the public names."""

import re

import pytest
import torch

from kvfill.plugins import Exact, Stitched, Tiled
from tests.strategies.test_stitch import FLOATS, PASSAGES, assert_close, in_place, read
from tests.support import groups as kv
from tests.support import passages, plugins
from tests.support.processes import ROOT
from tests.support.replays import receipt_of
from tests.support.tokens import prompt_of

PROMPT = prompt_of(500, 3)


@pytest.fixture
def stitched(tmp_path):
    return passages.Stitched(tmp_path, [kv.attention(**FLOATS)], PASSAGES)


def choosing(stitched, monkeypatch, choice):
    monkeypatch.setattr(plugins.Choosy, "choice", choice)
    rig = stitched.rig(name="tests.support.plugins:Choosy")
    request = rig.add(PROMPT)
    rig.step()
    return rig, request


def test_it_chooses_the_last_passage_and_its_end(stitched, monkeypatch):
    rig, request = choosing(stitched, monkeypatch, Stitched(prompt_index=2, tokens=70))
    expected = stitched.toy().values(PASSAGES[2][20:70], range(449, 499))
    assert_close(read(rig, request)[449:499], expected)
    assert receipt_of(rig, request) == ("stitched", 499, 0)


def test_the_manuals_example_does_what_it_says(stitched, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.S)
    (example,), defined = [each for each in blocks if "(ReplayStrategy)" in each], {}
    exec(example, defined)
    monkeypatch.setattr(plugins, "OneEnding", defined["OneEnding"], raising=False)
    rig = stitched.rig(name="tests.support.plugins:OneEnding")
    recorded, other = rig.add(PASSAGES[2]), rig.add(PROMPT)
    rig.step()
    ends = [
        stitched.toy().values(PASSAGES[0][end - 8 : end], range(491, 499)) for end in range(50, 100)
    ]
    assert any(torch.allclose(read(rig, other)[491:499], end, atol=2e-3) for end in ends)
    assert receipt_of(rig, recorded) == ("exact", len(PASSAGES[2]) - 1, 0)


def test_it_can_leave_the_end_to_the_requests_hash(stitched, monkeypatch):
    rig, request = choosing(stitched, monkeypatch, Stitched(prompt_index=1))
    ends = [
        stitched.toy().values(PASSAGES[1][end - 8 : end], range(491, 499)) for end in range(46, 91)
    ]
    assert sum(torch.allclose(read(rig, request)[491:499], end, atol=2e-3) for end in ends) == 1


@pytest.mark.parametrize(
    ("choice", "receipt"), [(Exact(3, 96), ("exact", 96, 403)), (Tiled(3), ("tiled", 499, 0))]
)
def test_it_chooses_a_prompt_to_replay_or_tile(choice, receipt, stitched, monkeypatch):
    rig, request = choosing(stitched, monkeypatch, choice)
    assert torch.equal(read(rig, request)[:96], in_place(stitched.toy(), PASSAGES[3])[:96])
    assert receipt_of(rig, request) == receipt


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        (Exact(4, 10), "has prompts 0 to 3, not 4"),
        (Tiled(-1), "has prompts 0 to 3, not -1"),
        (Stitched(9), "has prompts 0 to 3, not 9"),
        (Exact(0, 100), "after 1 to 99 tokens, not 100"),
        (Stitched(0, 16), "after 17 to 99 tokens, not 16"),
        (Stitched(tokens=500), "tokens, not 500"),
        ("stitch", "must give Exact, Tiled, Stitched or None"),
    ],
)
def test_a_choice_that_cannot_be_served_gets_a_real_prefill(
    choice, message, stitched, monkeypatch, log
):
    rig, request = choosing(stitched, monkeypatch, choice)
    assert receipt_of(rig, request) == (None, 0, 499)
    assert rig.receipts[request.request_id]["not_filled"] == "strategy_error"
    assert any("strategy 'choosy'" in line and message in line for line in log)


def test_with_recurrent_state_a_passage_must_end_whole(tmp_path, monkeypatch, log):
    stitched = passages.Stitched(tmp_path, [kv.attention(), kv.mamba()], PASSAGES)
    assert receipt_of(*choosing(stitched, monkeypatch, Stitched(0, 98)))[0] is None
    assert any("after 99 to 99 tokens, not 98" in line for line in log)
    assert receipt_of(*choosing(stitched, monkeypatch, Stitched(0)))[0] == "stitched"
