"""Deployments of several roles, as `size`, `report` and `diff` show them."""

import json
import random
import shlex
from datetime import datetime, timedelta
from pathlib import Path

import pytest

from kvfill.cli.main import main
from kvfill.measure import diff, load
from kvfill.measure.sizing import job, plots
from tests.support.pools import steady, write_trace
from tests.support.scheduled_pool import ScheduledPool

SIZE = "size m --prompts t.jsonl --max-tpot-ms 20 --max-ttft-ms 300 --window 2"


@pytest.fixture
def run(monkeypatch, tmp_path, no_child, capsys):
    """With `-tp 2`, a replica has two devices and prefills four times as quickly."""
    monkeypatch.chdir(tmp_path)
    write_trace(tmp_path / "t.jsonl", steady(12, 5, 1002, 30))

    def deployment_of(config, *others, **options):
        flags = [*config.engine_flags, *(each.values[0] for each in config.overrides)]
        devices = int(flags[-1]) if flags else 1
        return ScheduledPool(devices=devices, ms_per_token=0.1 / devices**2)

    monkeypatch.setattr(job, "deployment_of", deployment_of)
    return lambda line: (main(shlex.split(line)), " ".join("".join(capsys.readouterr()).split()))


def test_replicas_that_do_both_are_set_against_a_split_deployment(run):
    code, out = run(f"{SIZE} --vary role=both,split --price-per-gpu-hour 2 --out o")
    both, split = load("o/role=both.json"), load("o/role=split.json")
    assert (code, both.replicas, split.replicas) == (0, 3, 3)
    assert "3 replicas that do both (3 devices) at 6.00 an hour" in out
    assert ", or 2 replicas for prefill and 1 for decode (3 devices) at 6.00 an hour" in out
    page = Path("o/report.html").read_text()
    assert ("mean time to the first token" in page, "transfer of KV" in page) == (True, True)
    code, out = run("report o/role=split.json")
    assert (code, "Prefill pool. What decides" in out, "TTFT mean ms" in out) == (0, True, True)
    change = diff("o/role=both.json", "o/role=split.json", 0).sizing
    assert (change.devices, change.decided_by) == ((3, 3), ("time", "first_token, time"))
    assert change.ttft_ms[1] == pytest.approx(120, rel=0.01)


def test_each_pool_gets_its_own_flags_and_the_best_two_are_paired(run, monkeypatch):
    monkeypatch.setattr(plots, "plots_of", lambda result: {})
    sets = [
        f"{role[0]}{n}: --role {role} -tp {n}" for role in ("prefill", "decode") for n in (1, 3)
    ]
    Path("c.yaml").write_text("\n".join([*sets, "whole: --role both -tp 4"]))
    code, out = run(f"{SIZE} --configs c.yaml --out o")
    assert (code, "p1 with d1 needs the fewest devices" in out) == (0, True), out
    assert "1 replica that does both (4 devices), or 2 replicas for prefill and 1 for" in out
    code, out = run("diff o/p1.json o/d1.json")
    assert (code, "not for the same work" in out) == (1, True)
    assert run("diff o/p1.json o/p3.json --fail-over 10")[0] == 3


def test_a_given_pool_is_compared_by_its_first_tokens_too(run):
    for tp in (1, 2):
        assert run(f"{SIZE} --role prefill --replicas 2 -tp {tp} --json {tp}.json")[0] == 0
    change = diff("2.json", "1.json").sizing
    assert (change.tpot_change, change.ttft_change.estimate) == (
        None,
        pytest.approx(120 / 45 - 1, rel=0.1),
    )
    code, out = run("diff 2.json 1.json --fail-over 10")
    assert (code, "the time to the first token changed by +1" in out) == (3, True)


@pytest.mark.parametrize("zone", ["", "+05:30"])
@pytest.mark.parametrize("role", ["decode", "split"])
def test_a_log_with_dates_is_saved_with_them(role, zone, run, tmp_path):
    began = datetime.fromisoformat(f"2026-03-02T09:59:58{zone}")
    rows = [
        {"start_time": str(began + timedelta(seconds=at)), "isl": prompt, "osl": output}
        for at, prompt, output in steady(3, 4, 100, 10)
    ]
    write_trace(tmp_path / "t.jsonl", rows)
    assert run(f"{SIZE} --role {role} --json r.json")[0] == 0
    assert json.loads(Path("r.json").read_text())["traffic"]["began_at"] == began.isoformat()
    assert load("r.json").traffic.began_at == began
    assert "from 2026-03-02 " in run("report r.json")[1]


def test_outputs_of_one_token_are_compared_by_their_first_tokens_alone(run, tmp_path):
    write_trace(tmp_path / "t.jsonl", steady(4, 5, 1002, 1))
    code, out = run(f"{SIZE} --replicas 2 --vary tp=1,2 --out o")
    assert (code, "tp=2 is the quickest" in out) == (0, True), out
    change = diff("o/tp=1.json", "o/tp=2.json").sizing
    assert (change.tpot_change, change.ttft_change.estimate < -0.5) == (None, True)


@pytest.mark.filterwarnings("error::UserWarning:matplotlib", "error:constrained_layout")
def test_the_page_has_room_for_dozens_of_trials(run, tmp_path):
    write_trace(tmp_path / "t.jsonl", steady(1, 80, 100, 30))
    assert run(f"{SIZE} --percentile 99 --json r.json")[0] == 0
    result = load("r.json")
    assert len(result.trials) > 30
    # Only the trial that is for the tokens' times needs enough steps.
    assert "Likewise in trials" not in "".join(result.warnings)
    assert run("report r.json --html r.html")[0] == 0


def untidy_traffic(draw):
    """Sessions, of which some have a prompt or an output that is too short to decode."""
    for session in range(draw.choice([1, 3, 12])):
        at, prompt = draw.uniform(0, draw.choice([0, 5, 9000])), draw.choice([1, 20, 300, 900])
        for _ in range(draw.randint(1, 3)):
            lengths = {"input_length": prompt, "output_length": draw.choice([0, 1, 2, 8, 30])}
            yield lengths | {"created": 1772445590 + at, "session_id": session}
            at, prompt = at + draw.uniform(0.5, 4), prompt + draw.randint(1, 200)
    yield {"input_length": 50, "output_length": 5, "created": 1772445591}


@pytest.mark.parametrize("seed", range(24))
def test_any_sizing_is_saved_and_reported_as_it_was_shown(seed, run, tmp_path):
    draw = random.Random(seed)
    write_trace(tmp_path / "t.jsonl", untidy_traffic(draw))
    role = ["decode", "prefill", "both", "split"][seed % 4]
    flags = ["--percentile 90", "--percentile-of requests", "--router session-hash", "--rate 2"]
    flags += ["--max-ttft-ms 40", "--max-tpot-ms 5", *["--replicas 2"] * (role != "split")]
    code, shown = run(f"{SIZE} --role {role} {' '.join(draw.sample(flags, 2))} --json r.json")
    result = load("r.json")
    assert (code, result.complete) == (0 if result.replicas else 1, True)
    reported = run("report r.json")[1]
    assert reported[reported.index("trial") :] in shown
