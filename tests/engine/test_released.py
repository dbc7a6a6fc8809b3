"""The command lines, the plugin and the script that users wrote against earlier releases.

Each line of a release's commands.txt is an exit code of that release, and the command that gave it.
"""

import json
import os
import runpy
import shlex
import shutil
import sys
from contextlib import redirect_stdout
from functools import partial
from io import StringIO

import pytest
import torch

from kvfill.measure import load
from kvfill.measure.engines.http import launch
from kvfill.measure.engines.process import isolation
from tests.support.processes import ROOT, ForkedChild, in_process, kvfill

pytestmark = pytest.mark.engine

FIRST, SECOND, THIRD = (ROOT / f"tests/data/release-0.{minor}.0" for minor in (1, 2, 3))
RESULTS = shutil.ignore_patterns("bench.*", "compare.json", "diff.json", "size.json", "tried")


def work_in(folder):
    os.chdir(folder)
    sys.path.append(str(folder))


def shape_of(content):
    """Every path to a value in some JSON."""
    if not isinstance(content, dict | list):
        return {()}
    items = content.items() if isinstance(content, dict) else (("[]", item) for item in content)
    # Whether a run has anything to warn of depends on its noise.
    # A strategy's description has its own options, and `real` was once described as a `replay`.
    opaque = "warnings", "caveats", "strategy"
    items = ((key, None if key in opaque else value) for key, value in items)
    return {(key, *path) for key, value in items for path in shape_of(value)}


def run_commands(release, folder, asked):
    for line in (release / "commands.txt").read_text().splitlines():
        code, _, *arguments = shlex.split(line)
        if arguments == ["compare", "model"]:  # It no longer needs --prompts.
            continue
        try:
            done = kvfill(*arguments, before=partial(work_in, folder))
            assert done.code == int(code), (line, done.err)
        except SystemExit as stop:
            assert stop.code == int(code), line  # noqa: PT017
    for path in release.glob("*.json"):
        old, new = (json.loads(each.read_text()) for each in (path, folder / path.name))
        assert shape_of(old) <= shape_of(new)
    old, new = load(release / "bench.json"), load(folder / "bench.json")
    # The search has since come to try other batches on its way.
    ours, theirs = (
        {(p.context, p.batch, p.timed_steps, p.fidelity) for p in result.points if p.batch in asked}
        for result in (new, old)
    )
    assert ours == theirs
    assert [found.batch for found in new.max_batch] == [found.batch for found in old.max_batch]
    assert new.provenance.engine_flags == old.provenance.engine_flags


def test_the_first_releases_command_lines_and_plugin_still_work(tiny, tmp_path):
    shutil.copytree(FIRST, tmp_path, ignore=RESULTS, dirs_exist_ok=True)
    (tmp_path / "model").symlink_to(tiny("llama"))
    run_commands(FIRST, tmp_path, asked=(1, 20))


@pytest.fixture(params=[SECOND, THIRD], ids=lambda release: release.name)
def release(request, tmp_path):
    shutil.copytree(request.param, tmp_path, ignore=RESULTS, dirs_exist_ok=True)
    for name in ("model", "prompts.jsonl"):
        (tmp_path / name).symlink_to(ROOT / "tests/data/format-1" / name)
    return request.param


@pytest.mark.skipif(torch.cuda.is_available(), reason="it was recorded by the CPU backend")
def test_a_later_releases_command_lines_work_and_replay_its_recording(release, tmp_path):
    run_commands(release, tmp_path, asked=(1, 4))
    for path in release.glob("recording/pages/*"):
        assert (tmp_path / path.relative_to(release)).read_bytes() == path.read_bytes()
    replayed = load(tmp_path / "compare.json").runs["replay"]
    assert (replayed.fidelity, replayed.token_agreement) == ("exact", 1)


def output_of_script(folder):
    work_in(folder)
    isolation._start_child = ForkedChild
    launch.VLLM_COMMAND = "tests.support.forking_vllm"
    with redirect_stdout(StringIO()) as output:
        runpy.run_path("script.py")
    return output.getvalue()


def test_a_later_releases_script_prints_what_it_did(release, tmp_path):
    assert in_process(output_of_script, tmp_path) == (release / "script.out").read_text()
