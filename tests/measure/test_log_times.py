"""When a log's requests arrived, and whose they were."""

from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pytest

from kvfill.measure.inputs.trace_table import arrival_times
from tests.support.logs import LOGS, NOW, calls, check, figures, refusal, trace_of, write_log


@pytest.fixture(params=["log.jsonl", "log.csv"])
def write(request, tmp_path):
    return lambda rows: write_log(tmp_path / request.param, rows)


def dated(pattern, start=datetime(2026, 3, 13, 12, 59, 55), gap=1):
    return lambda n: f"{start + timedelta(seconds=n * gap):{pattern}}"


@pytest.mark.parametrize(
    "pattern",
    [
        "%Y-%m-%dT%H:%M:%S.%f",
        "%Y/%m/%d %H:%M:%S",
        "%Y-%m-%d %H:%M:%S,000",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%y %H:%M:%S",
        "%b %d, %Y @ %H:%M:%S",
        "%d/%b/%Y:%H:%M:%S +0100",
        "%Y-%m-%d %H:%M:%S UTC",
    ],
)
def test_dates_as_people_spell_them(pattern, write):
    found = check(write(calls(ts=dated(pattern))))
    assert (found["requests_per_s"], found["began_at"][:19]) == (1, "2026-03-13T12:59:55")


def test_time_zero_has_the_logs_own_date_and_zone(write):
    began = trace_of(write(calls(ts=dated("%Y-%m-%dT%H:%M:%S+05:30")))).began_at
    assert began.utcoffset() == timedelta(hours=5, minutes=30)
    assert began == datetime(2026, 3, 13, 12, 59, 55, tzinfo=timezone(began.utcoffset()))
    assert trace_of(write(calls())).began_at == datetime(2026, 3, 2, 9, tzinfo=UTC)
    assert trace_of(write(calls(ts=..., time_s=lambda n: n))).began_at is None


@pytest.mark.parametrize(
    "fields",
    [
        {"request_time": lambda n: 1 + n % 7},
        {"ts": ..., "time_ms": lambda n: 90_000 + n, "time": lambda n: NOW + n / 2},
        {"ts": lambda n: NOW + n * 3, "start_time": lambda n: NOW + n / 2},
        {"ts": lambda n: (NOW + n / 2) * 1000 ** (n % 3)},
        {"ts": lambda n: NOW + n * 1.5, "latency_s": lambda n: n, "event": "request_finished"},
        {"latency_s": lambda n: n, "object": "chat.completion"},
        {"ts": ..., "endTime": lambda n: NOW + n * 1.5, "durationMs": lambda n: 1000 * n},
        {"ts": ..., "finished_at": lambda n: NOW + n * 1.5, "latency": lambda n: n},
        {"ts": ..., "finished_at": lambda n: NOW + n * 1.5, "latency": lambda n: 1000 * n},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_the_time_that_can_be_an_arrival_is_found(fields, write):
    assert figures(write(calls(**fields)))[3] == pytest.approx(2)


AUTUMN = [*range(0, 7200, 100), *range(3600, 9000, 100)]


def autumn(n):
    return str(datetime(2026, 11, 1) + timedelta(seconds=AUTUMN[n]))


@pytest.mark.parametrize(
    ("rows", "fault"),
    [
        (calls(ts=..., time_ms=lambda n: 1000 + 37 * n), "could be how long each request took"),
        (
            calls(ts=..., time_s=lambda n: 0.1 + n % 7, completion_tokens=lambda n: 5 + n % 7 * 40),
            "could be how long each request took",
        ),
        (calls(ts=..., end_time=lambda n: NOW + n), "says when each request ended"),
        (calls(ts=..., timestamp_ms=lambda n: NOW + n), "give --time-unit s"),
        (calls(ts=lambda n: 46_083 + n / 86_400), "a spreadsheet's count of days"),
        (calls(ts=dated("%d/%m/%Y %H:%M:%S", datetime(2026, 3, 2))), "the day or the month"),
        (calls(len(AUTUMN), ts=autumn), "went back an hour"),
        (calls(len(AUTUMN), ts=autumn)[::-1], "went back an hour"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_times_that_cannot_be_trusted_get_a_question(rows, fault, write):
    assert fault in trace_of(path := write(rows)).time_fault
    assert figures(path)[1::2] == (500, None)


def test_a_unit_that_makes_a_trace_absurd_gets_a_question(write):
    path = LOGS / "seconds-as-ms.jsonl"
    assert "give --time-unit s or ms" in trace_of(path).time_fault
    assert figures(path, "--time-unit", "s")[3] == pytest.approx(2, rel=0.02)
    path = write(calls(ts=lambda n: 1000 * NOW + n))
    assert "give --time-unit ms" in trace_of(path, time_unit="s").time_fault


def test_a_period_can_avoid_the_hour_that_came_twice(write):
    path = write(calls(len(AUTUMN), ts=autumn))
    assert figures(path, "--since", "2026-11-01 02:00")[3] == pytest.approx(0.01)


def test_times_that_were_cut_are_spread_over_their_tick_with_a_seed():
    first, again = (trace_of(LOGS / "minutes.csv") for _ in range(2))
    times = first.requests["time"] + first.began_at.second + first.began_at.microsecond / 1e6
    assert np.bincount((times // 60).astype(int)).tolist() == [60] * 5
    assert np.bincount(times.astype(int)).max() < 8
    assert (first.requests["time"] == again.requests["time"]).all()


@pytest.mark.parametrize("direction", [1, -1])
def test_a_log_in_the_order_of_time_keeps_that_order_within_a_tick(direction, tmp_path):
    lengths = [2 + 37 * n % 101 for n in range(100)]
    rows = [f"{1_770_000_000 + n // 5},{length},9" for n, length in enumerate(lengths)]
    path = tmp_path / "log.csv"
    path.write_text("\n".join(["ts,prompt_tokens,completion_tokens", *rows[::direction]]))
    requests = np.sort(trace_of(path).requests, order="time")
    assert requests["prompt_len"].tolist() == lengths


def test_any_even_tick_is_found_and_bursts_that_were_meant_stay(write):
    cut = np.sort(np.random.default_rng(0).uniform(0, 100, 200)) // 5 * 5
    assert "cut to 5 s" in check(write(calls(200, ts=..., time_s=lambda n: cut[n])))["said"]
    bursts = trace_of(write(calls(200, ts=..., time_s=lambda n: n // 10 * 5)))
    assert len(np.unique(bursts.requests["time"])) == 20


def test_the_turns_of_one_tick_stay_in_order(write):
    rows = calls(ts=lambda n: NOW + n // 10 * 60, session_id="a", prompt_tokens=lambda n: 900 - n)
    requests = trace_of(write(rows)).requests
    assert (np.diff(requests["time"][:10]) < 0).all()


@pytest.mark.parametrize("strays", [[0], [NOW - 86_400], [NOW + 3600, NOW + 3601, 17]])
def test_a_few_rows_far_from_the_others_are_named_and_left_out(strays, write):
    found = check(write(calls() + calls(len(strays), ts=lambda n: strays[n])))
    assert (found["requests_per_s"], found["rows_left_out"]) == (2, len(strays))
    assert found["said"].count("line 2") == len(strays)


@pytest.mark.parametrize("unset", [0, "1970-01-01 00:00:00", "0001-01-01 00:00:00"])
def test_an_unset_time_among_dates_is_a_stray(unset, write):
    assert figures(write(calls(1, ts=unset) + calls(3, ts=dated("%F %T"))))[::3] == (3, 1)


def test_a_quiet_night_makes_no_strays(write):
    rows = calls(200, ts=lambda n: NOW + n + n // 99 * 50_000)
    assert check(write(rows))["rows_left_out"] == 0


@pytest.mark.parametrize(
    ("since", "until"),
    [
        ("2026-03-02 09:00:02", "2026-03-02T09:00:06"),
        ("2026-03-02T10:00:02+01:00", NOW + 6),
        (1000 * (NOW + 2), "2 Mar 2026 9:00:06"),
    ],
)
def test_a_period_includes_its_start_and_not_its_end(since, until, write):
    found = check(write(calls()), "--since", since, "--until", until)
    assert (found["prompts"], found["rows_left_out"]) == (8, 12)
    assert "from 2026-03-02 09:00:02+00:00 to 2026-03-02 09:00:05+00:00" in found["said"]


def test_a_period_that_cannot_be_used_says_why(write):
    assert "It runs from 2026-03-02 09:00:00" in refusal(write(calls()), "--since", "2027-01-01")
    assert "write a date" in refusal(write(calls()), "--since", "5")
    assert "need times" in refusal(write(calls(ts=...)), "--until", "5")
    undated = write(calls(ts=..., time_s=lambda n: n))
    assert "give it in seconds" in refusal(undated, "--since", "2027-01-01")
    assert figures(undated, "--since", "15")[0] == 5


def test_a_turn_follows_the_last_ones_end_by_its_wait_in_any_order_of_rows(tmp_path):
    header, *rows = (LOGS / "prefix-len.csv").read_text().splitlines()
    (path := tmp_path / "t.csv").write_text("\n".join([header, *rows[::-1]]))
    assert sorted(arrival_times(trace_of(path).requests, 0.01)) == pytest.approx([0, 1, 4, 5, 8, 9])
    assert arrival_times(trace_of(path, since=0.5).requests, 0.01) == pytest.approx([0, 4, 8])


def test_a_session_goes_with_the_turn_that_it_waits_for(write):
    rows = [
        {"session_id": n // 2, "isl": 5} | ({"delay": 9} if n % 2 else {"time_s": n})
        for n in range(4)
    ]
    assert trace_of(write(rows), since=1).requests["prompt_len"].tolist() == [5, 10]


def test_any_field_can_name_the_session(write):
    path = write(calls(gap=5, thread=lambda n: ["a", "b", "N/A", "b"][n % 4]))
    assert [check(path, *flags)["sessions"] for flags in ([], ["--session-field", "thread"])] == [
        20,
        7,
    ]
    assert "no field 'user'" in refusal(path, "--session-field", "user")


def test_requests_that_overlap_are_those_of_several_users(write):
    def rows(latency):
        times = {"ts": ..., "start_time": lambda n: NOW + n * 1.5, "latency_s": latency}
        return calls(session_id="app", prompt_tokens=lambda n: n % 2 * 9000 + 10 + n, **times)

    assert check(write(rows(1.4)))["sessions"] == 1
    assert trace_of(write(rows(2))).requests["session"].tolist() == [0, 1] * 10
    # With no latency, 100 tokens still take longer than the 0.1 s between these.
    assert check(write(calls(gap=0.1, session_id="app")))["sessions"] == 10
