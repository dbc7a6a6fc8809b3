"""The logs of gateways, tracing tools and agents: their rows and their lengths."""

import json
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvfill.errors import KVFillError
from kvfill.measure.inputs import files, source
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.shapes import APIS, TOOLS
from kvfill.measure.inputs.sharing import sharing_of
from kvfill.measure.prompt_options import PromptOptions
from tests.support.logs import (
    LOGS,
    NOW,
    advised,
    calls,
    check,
    figures,
    refusal,
    trace_of,
    write_log,
)

USUAL = (20, 500, 100, 2)


@pytest.fixture(params=["a log.jsonl", "a log.csv"])
def write(request, tmp_path):
    return lambda rows: write_log(tmp_path / request.param, rows)


@pytest.fixture
def write_json(tmp_path):
    return lambda rows: write_log(tmp_path / "log.jsonl", rows)


@pytest.mark.parametrize(
    ("name", "right", "sessions", "left_out"),
    [
        ("gateway-one-429.jsonl", (3, 2000, 200, 1), 3, 1),
        ("agent-transcript.jsonl", (3, 20_000, 300, 0.1), 1, 4),
        ("null-output.jsonl", USUAL, 20, 0),
        ("redacted-messages.jsonl", (80, 30_000, 50, 4), 80, 0),
        ("spend-empty-messages.json", (5, 6000, 200, 0.5), 5, 0),
        ("repeated-usage.jsonl", (3, 20_000, 300, 0.1), 1, 3),
        ("prefix-len.csv", (6, 9100, 100, 5 / 7), 2, 0),
        ("invocation-log.jsonl", (4, 16_000, 300, 1 / 3), 4, 0),
        ("observations.jsonl", (4, 8000, 400, 1), 4, 0),
        ("thoughts.jsonl", (4, 2000, 1000, 1), 4, 0),
        ("span-cached-twice.jsonl", (4, 10_000, 100, 1), 4, 0),
        ("two-models.csv", (20, 2100, 160, 2), 20, 0),
        ("duration-column.jsonl", USUAL, 20, 0),
        ("minutes.csv", (300, 200, 50, 1), 300, 0),
        ("stray-row.csv", (300, 1000, 100, 5), 300, 1),
        ("logged-at-the-end.csv", (40, 200, 498, 10), 40, 0),
        ("anonymous.csv", (300, 1000, 100, 10), 300, 0),
        ("delay-column.csv", (6, 1375, 100, 0.1), 1, 0),
        ("parent-chat.jsonl", (6, 48, 16, 0.4), 3, 0),
        ("dynamo-trace.jsonl", (8, 256, 40, 2), 2, 0),
        ("activity.csv", (4, 1500, 250, 1 / 3), 4, 0),
        ("profile-export.jsonl", (3, 800, 30, 2), 3, 0),
        ("sglang-metrics.log", (5, 3000, 150, 2), 5, 0),
        ("otlp-spans.jsonl", (4, 1200, 80, 1), 4, 0),
    ],
)
def test_each_tools_log(name, right, sessions, left_out):
    assert figures(LOGS / name) == pytest.approx(right, rel=0.003)
    found = check(LOGS / name)
    assert (found["sessions"], found["rows_left_out"]) == (sessions, left_out)


def test_what_a_log_says_is_shared_is_shared():
    assert sharing_of(trace_of(LOGS / "dynamo-trace.jsonl")).tokens.tolist() == [0] + [192] * 7
    assert sharing_of(trace_of(LOGS / "prefix-len.csv")).tokens.tolist() == [0, 8500, 9100] * 2


@pytest.mark.parametrize("suffix", [".csv", ".jsonl"])
@pytest.mark.parametrize(
    ("name", "values", "failed"),
    [
        ("upstream_code", [200, 502, 200, 504], 2),
        ("Backend Status", [200, 200, 429, 200], 1),
        ("upstream_code", [200.0, 502.0, None, 504.0], 2),
        ("error_code", [200.0, 502.0, None, 0.0], 1),
        ("area_code", [200, 415, 650, 212], 0),
    ],
)
def test_an_http_status_is_known_by_its_values(name, values, failed, suffix, tmp_path):
    rows = [{"prompt_tokens": 100, "completion_tokens": 9, name: value} for value in values]
    assert check(write_log(tmp_path / f"log{suffix}", rows))["rows_left_out"] == failed


@pytest.mark.parametrize("wanted", ["1", "1.0"])
def test_only_finds_a_whole_number_that_was_saved_with_a_point(wanted, tmp_path):
    tiers = "1", "1.0", "1.00", "1,0", "1.5", "10", "1.000", "v1.0"
    rows = [{"prompt_tokens": 100, "completion_tokens": 9, "tier": tier} for tier in tiers]
    assert check(write_log(tmp_path / "log.csv", rows), "--only", f"tier={wanted}")["prompts"] == 4


def test_the_manual_lists_every_shape():
    manual = (Path(__file__).parents[2] / "docs/inputs.md").read_text()
    tools = manual.split("## Shapes of log")[1].split("\n## ")[0]
    assert [shape.name for shape in (*TOOLS, *APIS) if shape.name not in tools] == []


def test_counts_win_over_text_unless_text_is_needed_or_named():
    path = LOGS / "redacted-messages.jsonl"
    file = read_prompt_file(path)
    file.require_text()
    assert next(file.prompts()).chat["messages"][0]["content"] == "redacted"
    assert figures(path, "--prompt-field", "messages")[1] is None


def test_counts_that_come_late_still_win_or_are_asked_about(write_json):
    failed = {"prompt": "x" * 600_000, "prompt_tokens": None, "status": "failure"}
    assert figures(write_json([failed, *calls(prompt="redacted")])) == USUAL
    rows = [{"prompt": "x" * 600_000}] * 2 + calls(prompt="redacted")
    assert "choose either with --prompt-field" in refusal(write_json(rows))


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"status": 500}, "a failed call"),
        ({"Status Code": "429 Too Many Requests"}, "a failed call"),
        ({"status": "Timed out"}, "a failed call"),
        ({"error": "overloaded"}, "a failed call"),
        ({"success": False}, "a failed call"),
        ({"endpoint": "/v1/embeddings", "completion_tokens": None}, "another kind of event"),
        ({"prompt_tokens": "-", "completion_tokens": "-"}, "no count of tokens"),
        ({"prompt_tokens": 0, "completion_tokens": 0}, "no count of tokens"),
        ({"status": 503, "prompt_tokens": -1, "ts": "never"}, "a failed call"),
        ({"request_id": "r3", "prompt_tokens": 500}, "a repeat of a response"),
    ],
    ids=str,
)
def test_a_row_that_is_no_request_is_left_out_by_its_reason(row, reason, write):
    rows = calls(request_id="r{}".format, error=float("nan"))
    path = write([{"ts": NOW + 30, "prompt_tokens": 9, "completion_tokens": 9} | row, *rows])
    assert figures(path) == USUAL
    assert check(path)["left_out"] == {reason: 1}


def test_the_totals_of_a_wrapper_or_of_a_chain_are_no_request(tmp_path, write):
    wrapper = {"usage": {"prompt_tokens": 10_000}, "data": calls()}
    (path := tmp_path / "t.json").write_text(json.dumps(wrapper))
    assert figures(path) == USUAL
    assert figures(write(calls(run_type="llm") + calls(30, run_type="chain"))) == USUAL


def test_usage_as_json_in_a_cell_wins_over_text(tmp_path):
    usage = json.dumps({"prompt_tokens": 500, "completion_tokens": 100})
    for more in ({}, {"prompt": "cut"}):
        rows = calls(prompt_tokens=..., completion_tokens=..., usage=usage, **more)
        assert figures(write_log(tmp_path / "t.csv", rows)) == USUAL


def test_redacted_text_without_counts_is_refused(write):
    path = write(calls(prompt_tokens=..., prompt="[REDACTED]", n_in=500))
    assert "'n_in'" in refusal(path)
    assert figures(path, "--prompt-field", "n_in") == USUAL


def test_a_log_with_other_lines_is_not_taken_for_prose(tmp_path):
    (path := tmp_path / "t.log").write_text("".join(f"INFO {json.dumps(c)}\n" for c in calls()))
    assert "line 1: not valid JSON" in refusal(path)


def test_a_row_of_totals_is_left_out(tmp_path):
    rows = [*calls(), {"ts": "Total", "prompt_tokens": 10_000, "completion_tokens": 2000}]
    assert figures(write_log(tmp_path / "t.csv", rows)) == USUAL


def test_a_streamed_response_has_its_first_time_and_its_last_output(write):
    chunks = [calls(id="r{}".format, completion_tokens=made) for made in (1, 100)]
    late = [row | {"ts": row["ts"] * 2 - NOW} for row in chunks[1]]
    assert figures(write(late + chunks[0])) == USUAL


@pytest.mark.parametrize("ids", [lambda n: n % 10, lambda n: "-", lambda n: None])
def test_a_counter_or_a_placeholder_shows_no_repeat(ids, write):
    assert figures(write(calls(request_id=ids))) == USUAL


def test_an_unknown_log_that_is_mostly_no_requests_stops(write):
    message = refusal(write(calls() + calls(30, prompt_tokens=None, completion_tokens=None)))
    assert "30 as no count of tokens" in message
    assert advised(message) == [USUAL]


def test_no_field_stands_in_for_an_empty_one(write):
    rows = calls(21, input_tokens=500, output_tokens=100)
    rows[-1] |= {"input_tokens": None, "prompt_tokens": 9000}
    rows[0] |= {"output_tokens": None, "completion_tokens": 9000}
    assert figures(write(rows)) == USUAL
    assert figures(write(calls(completion_tokens=None, max_tokens=4096)))[2] is None


def test_a_log_of_two_apis_counts_each_in_its_own_way(write_json):
    openai = {"prompt_tokens": 900, "completion_tokens": 10, "cache_read_input_tokens": 800}
    anthropic = {"input_tokens": 300, "output_tokens": 30, "cache_read_input_tokens": 800}
    assert figures(write_json([{"usage": openai}, {"usage": anthropic}]))[:3] == (2, 1000, 20)


def plain(**fields):
    return calls(
        prompt_tokens=..., completion_tokens=..., input_tokens=500, output_tokens=100, **fields
    )


@pytest.mark.parametrize(
    ("fields", "name", "choices"),
    [
        ({"cached_tokens": 400}, "cached_tokens", [(900, 100), (500, 100)]),
        ({"Prefix Length": 8000}, "Prefix Length", [(8500, 100), (500, 100)]),
        ({"reasoningTokens": 70}, "reasoningTokens", [(500, 170), (500, 100)]),
        ({"context_tokens": 4000}, "context_tokens", [(500, 100), (4000, 100)]),
        ({"cached_tokens": 8000, "total_tokens": 600}, "cached_tokens", [(8500, 100), (500, 100)]),
        ({"total_tokens": 1500}, "total_tokens", [(500, 100)]),
        ({"reasoning": 70}, "reasoning", [(500, 170), (500, 100)]),
        ({"system_tokens": 70}, "system_tokens", [(570, 100), (500, 100)]),
        ({"Total Calls": 12}, "Total Calls", [(500, 100)]),
        ({"request_count": 12}, "request_count", [(500, 100)]),
    ],
    ids=str,
)
def test_doubt_names_the_field_and_each_command_that_it_prints_works(fields, name, choices, write):
    message = refusal(write(plain(**fields)))
    assert f"`{name}`" in message
    assert [found[1:3] for found in advised(message)] == choices


def test_naming_the_input_leaves_a_doubt_about_the_output(write):
    path = write(plain(cached_tokens=400, reasoning_tokens=70))
    message = refusal(path, "--prompt-field", "input_tokens + cached_tokens")
    assert [found[1:3] for found in advised(message)] == [(900, 170), (900, 100)]


@pytest.mark.parametrize(
    ("fields", "lengths"),
    [
        ({"cached_tokens": 400, "total_tokens": 600}, (500, 100)),
        ({"cached_tokens": 400, "total_tokens": 1000}, (900, 100)),
        ({"cached_tokens": 400, "reasoning_tokens": 70, "total_tokens": 670}, (500, 170)),
        ({"cached_tokens": 400, "total_tokens": lambda n: 600 + n % 2 * 400}, (700, 100)),
        ({"cache_read_input_tokens": 400, "total_tokens": 600}, (500, 100)),
        ({"cache_read_input_tokens": 8000, "total_tokens": 600}, (8500, 100)),
        ({"reasoning": "Let me think.", "active_requests": 9, "tool_calls": 3}, (500, 100)),
        ({"input_tokens_details.cached_tokens": 400}, (500, 100)),
        ({"cached_tokens": 0, "requests": 1, "cached": 1, "max_reasoning_tokens": 9}, (500, 100)),
        (
            {"cache_creation_input_tokens": 70, "cache_creation.ephemeral_1h_input_tokens": 9},
            (570, 100),
        ),
    ],
    ids=str,
)
def test_a_total_or_a_name_settles_the_parts(fields, lengths, write):
    assert figures(write(plain(**fields)))[1:3] == lengths


def test_naming_a_known_field_keeps_its_parts_and_a_sum_is_taken_as_it_is():
    path, name = LOGS / "invocation-log.jsonl", "input.inputTokenCount"
    assert figures(path, "--prompt-field", name)[1] == 16_000
    assert figures(path, "--prompt-field", f"{name}+0")[1] == 20


def test_totals_of_many_requests_are_refused_whatever_the_flags():
    for flags in ([], ["--prompt-field", "input_tokens"]):
        assert "total of many requests" in refusal(LOGS / "usage-buckets.csv", *flags)


def test_several_models_are_named_and_one_can_be_chosen():
    path = LOGS / "two-models.csv"
    found = check(path)
    assert found["models"] == {"large": 10, "small": 10}
    assert "--only model=large" in found["said"]
    assert figures(path, "--only", "Model=LARGE") == (10, 4000, 300, 1)
    assert figures(path, "--only", "model=large", "--only", "model=small")[0] == 20
    assert "'small', 'large'" in refusal(path, "--only", "model=huge")
    assert "no field 'tier'" in refusal(path, "--only", "tier=a")


def test_only_and_a_period_choose_among_prompts_too(write):
    rows = calls(prompt_tokens=..., prompt="text {}".format, team=lambda n: n % 2)
    options = PromptOptions(only=["team=1"], since=NOW + 2, until="2026-03-02 09:00:04")
    prompts = read_prompt_file(write(rows), options).prompts()
    assert [each.text for each in prompts] == ["text 5", "text 7"]


def test_count_counts_requests_and_reads_no_further(write):
    path = write(calls(40, status=lambda n: 429 if n % 3 == 0 else 200, prompt_tokens=lambda n: n))
    assert trace_of(path, 4).requests["prompt_len"].tolist() == [1, 2, 4, 5]
    path = write([*calls(), {"ts": NOW, "prompt_tokens": "broken"}])
    assert len(trace_of(path, 20)) == 20


def test_too_many_rows_are_refused_before_any_is_parsed(write, monkeypatch):
    path = write(calls(prompt_tokens="broken"))
    monkeypatch.setattr(files, "MAX_ROWS", 10)
    with pytest.raises(KVFillError, match="too many rows"):
        read_prompt_file(path)


def test_parquet_with_nested_usage_and_a_map(tmp_path):
    usage = {"input_tokens": 100, "cache_read_input_tokens": 400, "output_tokens": 100}
    table = pyarrow.Table.from_pylist([{"ts": row["ts"], "usage": usage} for row in calls()])
    pyarrow.parquet.write_table(table, path := tmp_path / "t.parquet")
    assert figures(path) == USUAL
    pairs = pyarrow.array([[*usage.items()]] * 20, pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    pyarrow.parquet.write_table(table.set_column(1, "usage", pairs), path)
    assert figures(path) == USUAL


def test_a_failed_span_and_one_of_another_kind_are_left_out(write_json):
    lines = [json.loads(line) for line in (LOGS / "otlp-spans.jsonl").read_text().splitlines()]
    spans = lines[0]["resourceSpans"][0]["scopeSpans"][0]["spans"]
    spans += [spans[0] | {"status": {"code": 2}}, {"name": "GET /health"}]
    assert figures(write_json(lines)) == (4, 1200, 80, 1)


@pytest.mark.parametrize("block", [64, 1 << 18])
def test_both_of_csvs_parsers_give_the_same_rows_and_lines(block, tmp_path, monkeypatch):
    monkeypatch.setattr(source, "BLOCK_CHARS", block)
    header, notes = "ts,isl,osl,note", ["", '"a,\nb"', '"c ""d"""', "e"]
    lines = [f"{NOW + n / 2},500,100,{notes[n // 5]}".removesuffix(",") for n in range(20)]
    lines = [header, *lines[:17], header, "", ",,,", *lines[17:]]
    (path := tmp_path / "t.csv").write_text("\n".join(lines))
    assert figures(path) == USUAL
    assert check(path)["rows_left_out"] == 0
    path.write_text("\n".join([*lines, f"{NOW},1.000,1,"]))
    assert "line 30: `isl` is '1.000'" in refusal(path)


REQUESTS = st.lists(
    st.tuples(
        st.integers(0, 40), st.integers(2, 5000), st.integers(1, 900), st.sampled_from("ab-")
    ),
    min_size=2,
    max_size=25,
)
NOTES = st.dictionaries(
    st.sampled_from(["note", "Referer", "team"]), st.text('a1 ,"\n', max_size=9)
)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    REQUESTS,
    st.sampled_from([0.37, 1, 60]),
    st.sampled_from(["l.csv", "l.jsonl"]),
    NOTES,
    st.integers(),
)
def test_failures_repeats_other_fields_and_a_shuffle_change_no_figure(
    tmp_path_factory, requests, tick, name, notes, seed
):
    names = "ts", "prompt_tokens", "completion_tokens", "session_id", "request_id"
    clean = [
        dict(zip(names, (NOW + at * tick, *rest, f"r{n}"), strict=True))
        for n, (at, *rest) in enumerate(requests)
    ]
    draw = random.Random(seed)
    repeats = draw.sample(clean, len(clean) // 2)
    failed = [row | {"status": 500, "ts": NOW - 99, "completion_tokens": 0} for row in repeats]
    untidy = [row | notes for row in clean + repeats + failed]
    draw.shuffle(untidy)
    path = tmp_path_factory.mktemp("log") / name
    found = [(*figures(write_log(path, rows)), check(path)["sessions"]) for rows in (clean, untidy)]
    assert found[0] == pytest.approx(found[1])
