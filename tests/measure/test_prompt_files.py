"""The reader, which needs no model."""

import csv
import gzip
import io
import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvfill.cli.main import main
from kvfill.errors import KVFillError
from kvfill.measure.engines.serve_flags import parse_serve_flags
from kvfill.measure.inputs import files, json_records, source
from kvfill.measure.inputs.description import describe_file
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.trace import read_trace
from kvfill.measure.prompt_options import PromptOptions

DATA = Path(__file__).parents[1] / "data/prompts"
TEXTS = ["Name three rivers of Europe.", "Write a short poem, about rain.", "Why is the sky blue?"]


def chat(*contents, **more):
    roles = ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": each} for at, each in enumerate(contents)]
    return {"messages": messages, **more}


SAMPLES = {
    "table.csv": ("csv", TEXTS),
    "spaced.txt": ("jsonl", TEXTS),
    "strings.json": ("json", TEXTS),
    "wrapped.json": ("json", TEXTS),
    "parts.jsonl": ("jsonl", [chat([{"type": "text", "text": text}]) for text in TEXTS]),
    "one-object.json": ("json", [chat(TEXTS[0])]),
    "input-ids.jsonl": ("jsonl", [[first, 20, 31, 45] for first in (7, 8, 9)]),
    "trace.jsonl": ("jsonl", [600, 700, 800]),
}


def prompts_in(path, **options):
    file = read_prompt_file(path, PromptOptions(**options))
    if file.is_trace:
        return file.format, read_trace(file, print).trace.requests["prompt_len"].tolist()
    found = [(each.text, each.token_ids, each.chat) for each in file.prompts()]
    return file.format, [next(value for value in each if value is not None) for each in found]


@contextmanager
def piped(path):
    with subprocess.Popen(["cat", path], stdout=subprocess.PIPE) as process:
        yield Path(f"/proc/self/fd/{process.stdout.fileno()}")


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_sample_plain_and_gzipped_from_a_file_and_a_pipe(name, encoding, write):
    data = (DATA / name).read_text().replace("\n", "\r\n").encode(encoding)
    for path in (DATA / name, write(name.upper(), data), write(f"{name}.gz", gzip.compress(data))):
        assert prompts_in(path) == SAMPLES[name]
        with piped(path) as pipe:
            assert prompts_in(pipe) == SAMPLES[name]


def test_a_folder_of_shards_leaves_out_its_readme_aloud(tmp_path, write):
    assert prompts_in(DATA / "shards") == ("jsonl", TEXTS)
    shutil.copy(DATA / "shards/a.jsonl", tmp_path)
    write("b.jsonl.gz", gzip.compress((DATA / "shards/b.jsonl").read_bytes()))
    write("README.md", "# A data set")
    assert prompts_in(tmp_path) == ("jsonl", TEXTS)
    assert "left out 1 other file, first README.md" in read_prompt_file(tmp_path).summary(3)
    write("notes.txt", "Some prose.")
    with pytest.raises(KVFillError, match=r"both records, as in a\.jsonl, and prose, as in notes"):
        prompts_in(tmp_path)
    assert prompts_in(tmp_path, prompt_format="jsonl") == ("jsonl", TEXTS)


def test_a_tree_of_code_is_prose_without_its_json(tmp_path, write):
    code = "from a import (\n    text,\n    body,\n)\n\n\nprint(text)\n"
    write("src/a.py", code)
    write("package.json", '{"name": "a", "files": ["src"]}')
    assert prompts_in(tmp_path) == ("text", [code])


def test_a_servers_config_file_gives_its_engine_flags():
    assert parse_serve_flags("m", ["--config", str(DATA / "serve.yaml")]).engine.max_num_seqs == 12


def test_check_says_what_it_found_with_neither_torch_nor_vllm(capsys):
    assert main(["check", "--prompts", str(DATA / "trace.jsonl")]) == 0
    assert "the lengths of 3 requests" in capsys.readouterr().out
    code = "import sys; sys.modules.update(torch=None, vllm=None); import kvfill.cli.main as m"
    command = [sys.executable, "-c", f"{code}; m.main()", "check", "--json"]
    printed = subprocess.check_output([*command, "--prompts", DATA / "table.csv"])
    assert json.loads(printed).items() >= {"format": "csv", "prompts": 3}.items()


@pytest.mark.parametrize("command", [["record", "--out", "out"], ["compare"]])
def test_a_trace_cannot_be_prefilled(command, capsys):
    assert main([*command, "m", "--prompts", str(DATA / "trace.jsonl")]) == 1
    assert "holds lengths, and no text" in capsys.readouterr().err


TOOLS = [{"type": "function", "function": {"name": "f"}}]
TURNS = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]


@pytest.mark.parametrize(
    ("record", "prompt", "output_len"),
    [
        ("a", "a", None),
        ([5, 6], [5, 6], None),
        (chat("a")["messages"], chat("a"), None),
        ({"prompt": "a", "output_tokens_count": 7}, "a", 7),
        ({"prompt": [5, 6], "output_tokens": 7}, [5, 6], 7),
        ({"prompt": "a", "output_tokens": [1], "text": "b", "input_ids": [5]}, "a", None),
        ({"prompt": chat("a")["messages"]}, chat("a"), None),
        ({"text": "a", "body": "b", "output_length": 7}, "a", 7),
        ({"text": "a", "input_length": 0, "status": "failed", "error": "b"}, "a", None),
        ({"text": "a", "input_length": 9}, 9, None),
        ({"input_tokens": [5, 6]}, [5, 6], None),
        ({"turns": ["a", "b"]}, "a", None),
        ({"turns": [{"text": "a"}, {"text": "b"}]}, "a", None),
        ({"instruction": "a", "input": "b", "output": "c"}, "a\n\nb", None),
        ({"instruction": "a", "input": ""}, "a", None),
        ({"body": {"model": "m", "prompt": "a", "max_tokens": 7}}, "a", 7),
        ({"body": chat("a", tools=TOOLS, max_completion_tokens=7)}, chat("a", tools=TOOLS), 7),
        (chat("a", "b", prompt="a", id=3), chat("a", "b"), None),
        (chat("a", tools=json.dumps(TOOLS)), chat("a", tools=TOOLS), None),
        ({"conversations": TURNS}, "a", None),
        ({"input_length": 9, "output_length": 0}, 9, 0),
    ],
    ids=str,
)
def test_each_kind_of_record(record, prompt, output_len, write):
    for path in (
        write("p.jsonl", f"{json.dumps(record)}\n" * 2),
        write("p.json", json.dumps([record] * 2)),
    ):
        assert prompts_in(path)[1] == [prompt] * 2
        assert describe_file(read_prompt_file(path))[0].mean_output_tokens == output_len


def test_the_options_override_what_is_found(write):
    path = write("p.jsonl", json.dumps({"conversations": TURNS, "Question": "q"}))
    assert prompts_in(path, all_turns=True)[1] == [chat("a", "b")]
    assert prompts_in(path, prompt_field="question")[1] == ["q"]
    assert prompts_in(path, prompt_format="text") == ("text", [path.read_text()])
    assert prompts_in(write("t", "q\na\n"), prompt_format="csv", prompt_field="Q") == ("csv", ["a"])


@pytest.mark.parametrize(
    "content",
    [
        'sep=;\nid;Prompt\n1;a, b\n2;"c\r\n\r\nd"\n',
        'My prompts,,\n,,\nid,prompt,\n1,"a, b",\n,,\n2,"c\n\nd",\n',
        'id, prompt\n1, "a, b"\n2, "c\n\nd"\n',
        'id\tprompt\n1\ta, b\n\ufeffid\tprompt\n2\t"c\n\nd"',
        ',prompt\n0,"a, b"\n1,"c\n\nd"\n',
    ],
)
@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "no-suffix"])
def test_tables_as_spreadsheets_save_them(name, content, write):
    assert prompts_in(write(name, content))[1] == ["a, b", "c\n\nd"]


def test_a_burstgpt_trace_and_json_in_a_cell(write):
    content = "Timestamp,Model,Request tokens,Response tokens\n5,GPT-4,472,18\n9,GPT-4,1087.0,0\n"
    assert prompts_in(write("t.csv", content + "9,GPT-4,55.0,3\n"))[1] == [472, 55]
    assert prompts_in(write("t.csv", 'input_ids\n"[5, 6]"\n'))[1] == [[5, 6]]


@pytest.mark.parametrize(
    "text",
    [
        "[Illustration]\n\nOnce upon a time.\n",
        "[1] A footnote.\n",
        '"Late," she said.\n"Yes."\n',
        "{{ a template }}\n",
        "Instruction\n\nOpen the lid.\n",
        "# Tokens\nimport Name, Text\nprint(a, b)\n",
        "Roses, red\nViolets, blue\nSugar, sweet\n",
    ],
)
def test_prose_that_starts_like_something_else_is_kept_as_it_is(text, write):
    assert prompts_in(write("t.txt", text)) == ("text", [text])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t", "id,question\n1,a\n2,b\n", "it has 'id', 'question'. Name one with --prompt-field"),
        ("t", "Prompt\na\nb\n", "could be a table with the one column 'Prompt'"),
        ("t", "id,prompt\n1,a, b\n2,c\n", "line 2: 3 cells under a header of 2"),
        ("t.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: unexpected end of data"),
        ("t.csv", "prompt,Prompt\na,b\n", "the column 'prompt' is given twice"),
        ("t.csv", "id;input_length\n1;1.000\n", "no thousands separator"),
        ("t.txt", "{'prompt': 'a'}\n", "not valid JSON"),
        ("t.txt", 'A note\n{"prompt": "a"}\n{"prompt": "b"}\n', "line 1: not valid JSON"),
        ("t.json", '[\n"a",\n"b"\n', "line 4: not valid JSON: .* the end of the file"),
        ("t.json", '{"train": ["a"], "test": ["b"]}', "could be in 'train' or 'test'"),
        ("t.json", '{\n"prompt": "a",\n"prompt": "b"}', "the key 'prompt' is given twice"),
        ("t.json", "[" * 100_000, "nested too deeply"),
        ("t.yaml", "- prompt: a\n", "is YAML"),
        ("t.xlsx", b"PK\x03\x04\x14\x00", "save the sheet as CSV"),
        ("t.gz", gzip.compress(b'"a"\n"b"\n')[:-9], "a damaged gzip file"),
        ("t.parquet", b"PAR1 and no more", "not valid Parquet"),
        ("t.txt", b"a\n" * 200_000 + b"caf\xe9\n", "is not utf-8 text"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_is_ambiguous_or_broken_is_named(name, content, message, write):
    with pytest.raises(KVFillError, match=message):
        prompts_in(write(name, content))


def test_parquet(tmp_path, write):
    tools = [{"type": "function", "function": {"name": "f", "description": "d"}}]
    chats = [chat("a", tools=tools), chat("b", tools=TOOLS)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(chats), path := tmp_path / "data")
    assert prompts_in(path) == ("parquet", chats)
    assert prompts_in(write("p.gz", gzip.compress(path.read_bytes()))) == ("parquet", chats)
    with piped(path) as pipe, pytest.raises(KVFillError, match="cannot be piped"):
        prompts_in(pipe)
    pyarrow.parquet.write_table(pyarrow.table({"text": ["a", "b" * (33 << 20)]}), path)
    with pytest.raises(KVFillError, match="row 2 is too long"):
        prompts_in(path)


def containers_of(texts):
    records = [{"n": 12.5e-3, "prompt": text, "odd": [float("-inf"), True]} for text in texts]
    table = io.StringIO()
    csv.writer(table).writerows([("n", "prompt"), *enumerate(texts)])
    return {
        "lines.jsonl": "\n".join(map(json.dumps, records)),
        "array.json": json.dumps(records),
        "wrapped.json": json.dumps({"n": 1234567890123, "rows": records, "tags": ["a"]}, indent=1),
        "printed.json": "\n".join(json.dumps(record, indent=1) for record in records),
        "table.csv": table.getvalue(),
    }


@given(
    st.lists(st.text('a \n",\\{]é\u2028😀', max_size=40).map("x{}".format), min_size=1, max_size=6),
    st.integers(16, 90),
)
def test_where_a_read_stops_changes_nothing(tmp_path_factory, texts, chunk):
    folder = tmp_path_factory.mktemp("cut")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(source, "BLOCK_CHARS", chunk)
        patch.setattr(json_records, "BLOCK_CHARS", chunk)
        for name, content in containers_of(texts).items():
            (path := folder / name).write_text(content, "utf-8", newline="")
            assert prompts_in(path, prompt_format=path.suffix[1:])[1] == texts


@pytest.mark.parametrize("name", containers_of([]))
def test_a_file_is_read_no_further_than_is_needed(name, write):
    path = write(name, containers_of(["word " * 200] * 2000)[name])
    os.truncate(path, 2 * source.MAX_BYTES)  # The rest is NULs, which would be refused.
    tracemalloc.start()
    try:
        assert next(read_prompt_file(path, count=1).prompts()).text == "word " * 200
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
    with pytest.raises(KVFillError, match="the limit is 64 GiB"):
        read_prompt_file(path)


@pytest.mark.parametrize("name", containers_of([]))
def test_a_record_has_a_limit_after_decompression(name, write):
    content = containers_of(["a", "LONG"])[name].replace("LONG", "b" * (33 << 20))
    with pytest.raises(KVFillError, match="the limit is 32 MiB a record"):
        prompts_in(write(f"{name}.gz", gzip.compress(content.encode(), 1)))


def test_size_and_count_have_limits_after_decompression(write, monkeypatch):
    monkeypatch.setattr(files, "MAX_PROMPTS", 2)
    with pytest.raises(KVFillError, match="too many rows"):
        prompts_in(DATA / "shards")
    monkeypatch.setattr(files, "MAX_BYTES", 1 << 20)
    with pytest.raises(KVFillError, match="is too large"):
        prompts_in(write("t.gz", gzip.compress(b"word " * (1 << 20))))
