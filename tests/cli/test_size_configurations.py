"""`size` with `--vary` and `--starts`, on replicas whose capacity is worked out by hand."""

import shlex
from pathlib import Path

import pytest

from kvfill.cli.main import main
from kvfill.errors import EngineError
from kvfill.measure import load
from kvfill.measure.sizing import job, plots
from tests.support.pools import VirtualPool, steady, write_trace


@pytest.fixture
def size(monkeypatch, tmp_path, no_child):
    """25 requests are in flight. Each start of an engine holds the next of `slots` at once."""
    monkeypatch.chdir(tmp_path)
    write_trace(tmp_path / "t.jsonl", steady(25, 30, 100, 100))
    # Drawing is slow, and tested elsewhere.
    monkeypatch.setattr(plots, "plots_of", lambda result: {})

    def size(line, *slots):
        waiting = list(slots)

        def deployment_of(config, *others, **options):
            if not (most := waiting.pop(0)):
                raise EngineError("the engine failed to start")
            devices = next((int(each.values[0]) for each in config.overrides), 1)
            return VirtualPool(
                max_num_seqs=most, devices=devices, step_ms=10 if most < 100 else most / 10
            )

        monkeypatch.setattr(job, "deployment_of", deployment_of)
        words = f"size m --prompts t.jsonl --max-tpot-ms 40 --window 5 {line}"
        code = main(shlex.split(words))
        assert not waiting
        return code

    return size


def test_configurations_are_ranked_by_cost_and_a_second_run_resumes(size, capsys):
    """The devices are 4 x 1, 1 x 2, none and 1 x 8."""
    line = "--vary tp=1,2,4,8 --price-per-gpu-hour 9 --out o"
    assert size(line, 7, 30, 0, 99) == 0
    out = capsys.readouterr().out
    # Two devices cost 18 an hour, in which 25 * 100 * 3600 tokens are made.
    assert "tp=2 is the cheapest" in out
    assert "tp=2 needs 1 decode replica (2 devices) at 18.00 an hour and 2.00 for a million" in out
    assert "tp=4 is left out, because it failed" in out
    assert [load(f"o/tp={n}.json").devices for n in (1, 2, 8)] == [4, 2, 8]
    assert "tp=2 is the cheapest" in Path("o/report.html").read_text()
    assert size(line, 99) == 0
    assert load("o/tp=4.json").devices == 4


def test_the_worst_start_gives_the_answer(size):
    assert size("--starts 3 --json r.json", 10, 7, 10) == 0
    result = load("r.json")
    assert (result.replicas, result.provenance.starts, result.complete) == (4, 3, True)
    assert result.failing_trial.replicas == 3
    (caveat,) = (each for each in result.caveats if each.kind == "starts_disagree")
    assert "needed 3, 4 and 3 replicas" in caveat.message


def test_starts_that_agree_get_no_caveat(size):
    assert size("--starts 2 --json r.json", 10, 10) == 0
    assert (load("r.json").replicas, load("r.json").caveats) == (3, [])


def test_a_given_pool_is_ranked_by_the_time_that_the_same_requests_take(size, capsys):
    """Their steps take 10.3 and 10 ms, which one start of each cannot tell from chance."""
    assert size("--replicas 2 --vary tp=1,2 --out one", 103, 100) == 0
    out = capsys.readouterr().out
    assert ("-2.9%" in out, "tp=2 and tp=1 tie" in out, "--starts 3" in out) == (True,) * 3
    assert size("--replicas 2 --vary tp=1,2 --out three --starts 3", *[103, 100] * 3) == 0
    assert "tp=2 is the quickest" in capsys.readouterr().out
    assert load("three/tp=1.json").start_tpot_ms == pytest.approx([10.3] * 3)


def test_a_given_pool_that_fails_is_ranked_too(size, capsys):
    assert size("--replicas 2 --vary tp=1,2 --out o", 500, 100) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert rows[-3:-1] == [["1", "tp=2", "yes"], ["2", "tp=1", "no"]]


def test_a_given_pool_behind_another_router_says_why_it_is_not_ranked(size, capsys):
    assert size("--replicas 2 --vary router=round-robin,session-hash --out o", 100, 100) == 0
    assert "its pool holds, but on other requests" in capsys.readouterr().out
