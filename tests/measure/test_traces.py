"""Traces as the tools that people use write them."""

import json
from datetime import datetime
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfill.cli.main import main
from kvfill.errors import KVFillError
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.sharing import SharedPrompts, sharing_of
from kvfill.measure.inputs.steady_mix import read_requests
from kvfill.measure.inputs.trace import read_trace
from kvfill.measure.inputs.trace_table import arrival_times
from kvfill.measure.prompt_options import PromptOptions

DATA = Path(__file__).parents[1] / "data/prompts"


@pytest.fixture
def write(tmp_path):
    def write(content, name=None):
        is_table = isinstance(content, str)
        path = tmp_path / (name or ("t.csv" if is_table else "t.jsonl"))
        path.write_text(content if is_table else "\n".join(map(json.dumps, content)))
        return path

    return write


@pytest.fixture
def check(capsys):
    def check(path, *flags):
        assert main(["check", "--prompts", str(path), "--json", *flags]) == 0
        return tuple(json.loads(capsys.readouterr().out).values())[1:5]

    return check


def trace_in(path, said=None, **options):
    file = read_prompt_file(path, PromptOptions(**options))
    return read_trace(file, ([] if said is None else said).append).trace


def mix_in(path, **options):
    file = read_prompt_file(path, PromptOptions(**options))
    return read_requests(file, None, lambda _: None).mix(1 << 20, False, False)


@pytest.mark.parametrize(
    ("name", "field", "figures", "context"),
    [
        ("simulator.csv", "num_prefill_tokens", (3, 2200 / 3, 370 / 3, 2 / 2.25), 1037),
        ("bench-serve-result.json", "input_lens", (3, 2800 / 3, 80, None), 1130),
        ("output-column.csv", "input_tokens", (2, 250, 7000, None), 3814),
        ("cached-input.jsonl", "input_tokens", (4, 3012, 120, None), 3072),
        ("nested-usage.jsonl", "usage.prompt_tokens", (3, 1000, 70, None), 1034),
        ("session-increments.jsonl", "input_length", (24, 1440, 150, 23 / 7.7), 1515),
        ("agent-sessions.jsonl", "in", (4, 1440, 140, 0.75), 1728),
        ("burst.jsonl", "input_length", (150, 800, 100, 149 / 240.29), 850),
    ],
)
def test_each_tools_trace_by_itself_and_with_its_field_named(name, field, figures, context, check):
    assert check(DATA / name) == pytest.approx(figures)
    assert check(DATA / name, "--prompt-field", field) == pytest.approx(figures)
    assert mix_in(DATA / name).context == pytest.approx(context, abs=1)


def test_a_steady_batch_says_how_much_sharing_it_leaves_out(write):
    request = {"input_length": 4096, "output_length": 9}
    path = write([request | {"hash_ids": [*range(6), 10 + n, 50 + n]} for n in range(16)])
    (caveat,) = mix_in(path).caveats
    assert f"{15 * 3072 / (16 * 4096):.0%} of the prompts' tokens repeat" in caveat.message
    assert "`kvfill size`" in caveat.message
    assert mix_in(DATA / "burst.jsonl").caveats == []


def test_a_length_may_have_an_exponent_if_it_is_whole(write, check):
    assert check(write("isl,osl\n1e+05,3.740E+03\n")) == (1, 100_000, 3740, None)
    with pytest.raises(KVFillError, match=r"line 2: `osl` is '1\.25e1'; write a count"):
        trace_in(write("isl,osl\n1e+05,1.25e1\n"))


def test_text_has_arrival_times_and_no_length_without_a_tokenizer(check):
    assert check(DATA / "text-input.jsonl") == pytest.approx((3, None, 30, 10))


def test_the_line_names_each_field_and_what_it_found_none_for(write):
    def line(path):
        trace_in(path, said := [])
        return said[0]

    assert line(DATA / "simulator.csv").endswith(
        "Input is `num_prefill_tokens`; output is `num_decode_tokens`; time is `arrived_at`, "
        "in seconds, as Vidur writes it."
    )
    assert "No field was found for output or time" in line(write("input_tokens,reply\n5,6\n"))


def test_named_fields_may_be_nested_and_hold_numbers(write, check):
    records = [{"a": {"b": {"In": n}}, "made": n // 10, "at": {"s": n}} for n in (100, 300)]
    flags = "--prompt-field a.b.in --output-field made --time-field at.s --time-unit ms"
    assert check(write(records), *flags.split()) == pytest.approx((2, 200, 20, 5))
    table = write("a.b.in,made,at.s\n100,10,100\n300,30,300\n")
    assert check(table, *flags.split()) == pytest.approx((2, 200, 20, 5))
    lists = write([{"x": [100, 300], "y": [10, 30]}], "t.json")
    assert check(lists, "--prompt-field", "x", "--output-field", "y") == (2, 200, 20, None)


def test_a_column_of_text_may_have_a_number_in_it(write):
    file = read_prompt_file(write("q\nWhy?\n42\n"), PromptOptions(prompt_field="q"))
    assert [entry.text for entry in file.prompts()] == ["Why?", "42"]


@pytest.mark.parametrize(
    ("record", "lengths"),
    [
        # LiteLLM gives Anthropic's names beside a total that includes them.
        ({"usage": {"prompt_tokens": 90, "cache_read_input_tokens": 80}}, (90, None)),
        ({"message": {"usage": {"input_tokens": 10, "cache_read_input_tokens": 80}}}, (90, None)),
        ({"max_tokens": 999, "usage": {"prompt_tokens": 90, "completion_tokens": 7}}, (90, 7)),
        ({"choices": [{"text": "a"}], "usage": {"prompt_tokens": 90}}, (90, None)),
        ({"usageMetadata": {"promptTokenCount": 90, "candidatesTokenCount": 7}}, (90, 7)),
    ],
)
@pytest.mark.parametrize("name", ["t.jsonl", "t.json"])
def test_usage_records(record, lengths, name, write, check):
    assert check(write([record], name))[1:3] == lengths


@pytest.mark.parametrize(
    ("content", "seconds"),
    [
        ("TIMESTAMP,ContextTokens\n2023-11-16 23:59:59.5000000,5\n2023-11-17 00:00:01.75,5", 2.25),
        ("time,isl\n2024-01-01T01:00:00+01:00,5\n2024-01-01T00:00:03Z,5", 3),
        ("Timestamp,Request tokens\n5,5\n345605,5", 345600),
        ("Time (ms);isl\n0;5\n2,5;5", 0.0025),
        ("ts,isl\n1700000002,5\n1700000000,5", 2),
        ("ts,isl\n1700000000000,5\n1700000000250,5", 0.25),
        ([{"timestamp": 1700000000 + n, "input_length": 5} for n in (0, 2)], 2),
        ([{"timestamp": n, "input_length": 5, "parent_chat_id": -1} for n in (0, 2)], 2),
        ([{"timestamp": n, "input_length": 5} for n in (0, 2)], 0.002),
    ],
)
def test_a_unit_that_the_file_shows(content, seconds, write):
    trace = trace_in(write(content))
    assert (trace.time_fault, trace.requests["time"].min()) == (None, 0)
    assert trace.requests["time"].max() == pytest.approx(seconds, rel=1e-5)


def test_parquets_own_dates(tmp_path, check):
    times = [datetime(2024, 1, 1, 0, 0, second) for second in (0, 4)]
    pyarrow.parquet.write_table(pyarrow.table({"time": times, "isl": [5, 5]}), tmp_path / "t")
    assert check(tmp_path / "t")[3] == 0.25


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        ("timestamp,prompt_tokens\n0,5\n20,5", "unit of `timestamp` is not known: give --time-u"),
        ("timestamp,input_length\n0,5\n20,5", "unit of `timestamp` is not known"),
        ([{"timestamp": n, "input_length": 5} for n in (0, 0.5)], "unit of `timestamp` is not"),
        ("timestamp,isl\n01/02/2024 10:00,5", "line 2: `timestamp` is '01/02/2024 10:00'"),
        ("timestamp;isl\n0;5\n1,500;5", "line 3: `timestamp` is '1,500'"),
        ("timestamp,isl\n2024-01-01,5\n7,5", "line 3: .* the times before it are dates"),
        ([{"timestamp": float("inf"), "isl": 5}], "line 1: `timestamp` is 'inf'"),
    ],
)
def test_ambiguous_times_are_never_guessed_and_stop_only_what_needs_them(
    content, fault, write, check, capsys
):
    path = write(content)
    with pytest.raises(KVFillError, match=fault):
        raise KVFillError(trace_in(path).time_fault)
    assert (check(path)[3], mix_in(path).context) == (None, 5)
    assert main(["check", "--prompts", str(path), "--time-field", "timestamp"]) == 1


def test_a_row_with_no_time_is_named(write):
    assert "line 3: it has no `time_s`" in trace_in(write("time_s,isl\n0,5\n,5\n")).time_fault


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("isl,osl\n5,6\n", {"output_field": "made"}, "no field 'made'; it has 'isl', 'osl'"),
        ("isl,osl\n5,6\n", {"time_field": "at"}, "no field 'at'"),
        ("isl,osl,OSL\n5,6,7\n", {}, "the column 'osl' is given twice"),
        ("n\n1.000\n", {"prompt_field": "n"}, "no thousands separator"),
        ([{"input_lens": [5, 6], "output_lens": [1]}], {}, "2 items, and output_lens has 1"),
        (
            [{"requests": [{"in": 5, "out": 1}, {"in": -5, "out": 1}]}],
            {},
            "line 1, request 2: `in`",
        ),
    ],
)
def test_mistakes_are_named(content, options, message, write):
    with pytest.raises(KVFillError, match=message):
        trace_in(write(content), **options)


def test_a_turn_comes_its_delay_after_the_one_before_has_decoded():
    trace = trace_in(DATA / "session-increments.jsonl")
    assert trace.requests["prompt_len"][8:11].tolist() == [600, 840, 1080]
    assert arrival_times(trace.requests, 0.01)[7:11] == pytest.approx([16.8, 0.7, 3.1, 5.5])
    assert sharing_of(trace).tokens[8:11].tolist() == [0, 600, 840]


def test_without_a_delay_or_with_repeated_ids_a_turn_is_a_whole_context(write):
    said = []
    turns = [{"session_id": 1, "input_length": length} for length in (600, 90, 80)]
    assert trace_in(write(turns), said).requests["prompt_len"].tolist() == [600, 90, 80]
    assert "needs a `delay`" in said[1]
    turn = {"session_id": 1, "delay": 5, "input_length": 512, "hash_ids": [7]}
    turns = [turn, turn | {"input_length": 1024, "hash_ids": [7, 8]}, turn | {"hash_ids": [9]}]
    assert trace_in(write(turns)).requests["prompt_len"].tolist() == [512, 1024, 1536]


@pytest.mark.parametrize("indent", [None, 1])
def test_an_agents_block_ids_are_each_sessions_own(indent, write, tmp_path):
    for number, line in enumerate((DATA / "agent-sessions.jsonl").read_text().splitlines()):
        write(json.dumps(json.loads(line), indent=indent), f"{number}.json")
    for path in (DATA / "agent-sessions.jsonl", tmp_path):
        trace = trace_in(path)
        assert trace.requests["session"].tolist() == [0, 0, 2, 2]
        assert sharing_of(trace).tokens.tolist() == [0, 640, 0, 1280]
    assert "33% of the prompts' tokens repeat" in str(mix_in(tmp_path).caveats)
    assert not mix_in(DATA / "burst.jsonl").caveats


@pytest.mark.parametrize("first", [0, 10])
def test_a_subagents_requests_belong_to_its_session(first, write):
    agent = {"t": 10, "requests": [{"t": first + t, "in": 5, "out": 1} for t in (0, 2)]}
    trace = trace_in(write([{"requests": [{"t": 0, "in": 5, "out": 1}, agent]}]))
    assert trace.requests[["time", "session"]].tolist() == [(0, 0), (10, 0), (12, 0)]


@pytest.mark.parametrize(
    ("length", "ids", "size"),
    [(600, [1, 2], 512), (40, ["a", "b", "c"], 16), (9000, [-1, 1 << 70], 512), (3, [1] * 9, None)],
)
def test_a_blocks_size_is_the_one_that_fits(length, ids, size, write):
    assert trace_in(write([{"input_length": length, "hash_ids": ids}])).block_size == size


@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=5), min_size=1, max_size=8))
def test_prompts_share_just_the_tokens_that_their_ids_say(tmp_path_factory, ids):
    path = tmp_path_factory.mktemp("ids") / "t.jsonl"
    records = [{"input_length": 4 * len(each), "hash_ids": each, "block_size": 4} for each in ids]
    path.write_text("\n".join(map(json.dumps, records)))
    prompts = SharedPrompts(
        [4 * len(each) for each in ids],
        sharing_of(trace_in(path)),
        lambda _, counts: np.split(np.arange(sum(counts)), np.cumsum(counts)),
    )

    def common(one, other):
        pairs = enumerate(zip(one, other, strict=False))
        return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))

    for a, b in np.ndindex(len(ids), len(ids)):
        assert common(prompts[a], prompts[b]) == 4 * common(ids[a], ids[b])
