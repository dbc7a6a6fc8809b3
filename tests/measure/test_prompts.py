import json
import os
from types import SimpleNamespace

import pytest

from kvfill.errors import KVFillError
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.tokenizer import require_count, tokenize
from kvfill.measure.fills.choice import fill_of
from kvfill.measure.inputs.files import read_prompt_file
from kvfill.measure.inputs.source import MAX_BYTES
from tests.support.recordings import write_recording

LINES = [
    '{"prompt": "w10 w11\u2028w12", "output_tokens": 4}',
    '{"prompt_token_ids": [7, 8, 9]}',
    '{"messages": [{"role": "user", "content": "w20"}]}',
]
TOKENS = [[1, 10, 11, 12], [7, 8, 9], [3, 20, 4]]


@pytest.fixture(scope="module")
def flags(tiny):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "environ", os.environ.copy())
        return EngineFlags(str(tiny("llama")), ["--max-model-len", "64"])


@pytest.fixture
def read(flags, tmp_path):
    def read(text, name="p.jsonl", context=None, count=None, say=print, **how):
        if text is not None:
            (tmp_path / name).write_text(text, **how)
        file = read_prompt_file(tmp_path / name)
        prompts = tokenize(file, flags, context, count, 0, say)
        require_count(prompts, count, file)
        return prompts

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_json_lines_as_people_save_them(encoding, newline, read):
    text = "\n" + "\n \n".join(LINES).replace('"prompt"', '"Prompt"').replace("user", "User")
    assert read(text, "P.JSONL", encoding=encoding, newline=newline) == TOKENS


def test_context_and_count_cut_a_list_of_prompts(read):
    assert read("\n".join(LINES), context=2, count=2) == [[1, 10], [7, 8]]


@pytest.mark.parametrize("name", ["share.json", "share.jsonl"])
def test_sharegpt_gives_each_conversations_first_question(name, read):
    turns = [{"from": "system", "value": "w9"}, {"from": "Human ", "value": "w5 w6"}]
    items = [{"id": "a", "conversations": turns}, {"id": "b", "conversations": []}]
    said = []
    assert read(json.dumps(items, indent=2), name, say=said.append) == [[1, 5, 6]]
    assert said[0].startswith("Read 2 prompts from")
    assert said[1].startswith("Left out 1 prompt with no user turn")
    assert said[1].endswith("item 2.")


@pytest.mark.parametrize(
    "text", ["w5 w6 w7\nw8 w9\nw10 w11", "\ufeffw5 w6 w7\r\n\r\nw8 w9\r\nw10 w11\r\n"]
)
def test_text_is_cut_into_prompts_of_one_length(text, read):
    assert read(text, "t.txt", context=4) == [[1, 5, 6, 7], [1, 8, 9, 10]]
    assert read(text, "t.txt") == [[1, *range(5, 12)]]


def test_a_folder_is_read_in_order_without_its_hidden_files(read, tmp_path):
    for name, text in {"b.txt": "w7 w8", "a.txt": "w5 w6", ".hidden": "w9"}.items():
        (tmp_path / name).write_text(text)
    assert read(None, ".", context=5) == [[1, 5, 6, 7, 8]]


def test_a_prompt_with_nothing_to_record_is_left_out_aloud(read):
    said = []
    assert read('{"prompt_token_ids": [5]}\n' + LINES[1], say=said.append) == [TOKENS[1]]
    assert "line 1" in said[1]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"prompt": "w5"', "not valid JSON"),
        ('["w5"]', "'prompt' should be a valid string"),
        ('{"question": "w5"}', "no field is known .* it has 'question'. Name one with --prompt-f"),
        ('{"prompt": "w5", "prompt_token_ids": [5]}', "it has prompt and prompt_token_ids"),
        ('{"input_length": 5}', "it holds a length, and no text"),
        ('{"prompt": null}', "its prompt is empty"),
        (
            '{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
            "'messages.0.content.0.type' should be 'text'",
        ),
        ('{"prompt": "w5", "PROMPT": "w6"}', "the key 'prompt' is given twice"),
        ('{"prompt": 5}', "'prompt' should be a valid string"),
        ('{"prompt_token_ids": [1, true]}', "'prompt_token_ids.1' should be a valid int"),
        (
            '{"prompt_token_ids": [1, 512]}',
            "token 512 is outside the vocabulary, which is 0 to 511",
        ),
        ('{"prompt_token_ids": [1, -1]}', "token -1 is outside the vocabulary"),
        (
            json.dumps({"prompt": "w5 " * 64}),
            "the prompt's 65 or more tokens.* over the model's length of 64",
        ),
        ('{"messages": [{"role": "user"}]}', "messages.0: a message needs `content`"),
        ('{"prompt": ' + "[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_line_is_named_by_its_number(line, message, read):
    with pytest.raises(KVFillError, match=f"p.jsonl, line 3: {message}"):
        read(f"{LINES[0]}\n\n{line}\n")


def test_files_that_cannot_be_used(read, tmp_path):
    with pytest.raises(KVFillError, match="holds no prompt"):
        read("\n\n")
    with pytest.raises(KVFillError, match="is not utf-8 text"):
        read("w5\ncafé", "t.txt", encoding="latin-1")
    with pytest.raises(KVFillError, match=r"--count is 4, but .* gives only 3"):
        read("\n".join(LINES), count=4)
    os.truncate(tmp_path / "p.jsonl", MAX_BYTES + 1)
    with pytest.raises(KVFillError, match="the limit is 64 GiB"):
        read(None)


@pytest.fixture
def encoded(flags, monkeypatch):
    """The texts that the tokenizer was given."""
    texts = []

    def encode(text, **how):
        texts.append(text)
        return real.encode(text, **how)

    real = flags.tokenizer
    monkeypatch.setattr(flags, "tokenizer", SimpleNamespace(encode=encode))
    return texts


def test_blank_lines_and_indentation_reach_the_tokenizer(read, encoded):
    text = "\nw5 w6\n\n\n    w7\n \nw8\n"
    read(text, "t.txt")
    read(text, "t.txt", context=3)
    assert [each for each in encoded if each] == [text, text]


@pytest.mark.parametrize("shape", ["text", "prompt", "chat"])
def test_only_the_start_of_a_huge_prompt_is_tokenized(shape, read, encoded):
    text = "w5 w6 w7 " * 300_000
    record = {"messages": [{"role": "user", "content": text}]} if shape == "chat" else text
    content, name = (text, "t.txt") if shape == "text" else (json.dumps(record), "p.jsonl")
    with pytest.raises(KVFillError, match="over the model's length of 64"):
        read(content, name)
    assert 0 < sum(map(len, encoded)) < 10_000
    assert read(None, name, context=5, count=1) == [[3 if shape == "chat" else 1, 5, 6, 7, 5]]


def test_the_tokens_that_are_held_have_a_limit(read, monkeypatch):
    monkeypatch.setattr("kvfill.measure.engines.tokenizer.MAX_TOKENS", 7)
    assert read("\n".join(LINES), count=2) == TOKENS[:2]
    with pytest.raises(KVFillError, match="too many tokens"):
        read(None)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_chat_is_rendered_as_the_server_renders_it(choice, read, flags, monkeypatch):
    # The server parses a call's arguments, joins text parts, and spells out a tool's fields.
    template = (
        "{{ tools[0].function.name }} {{ tools[0].type == 'function' and 'w6' }} {{ extra }} "
        "{{ messages[0].content.split() | join(' ') }} "
        "{{ messages[1].tool_calls[0].function.arguments.city }}"
    )
    monkeypatch.setitem(flags.chat_options, "chat_template", template)
    call = {"name": "w5", "arguments": '{"city": "w10"}'}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": word} for word in ("w8", "w9")]},
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": call}]},
    ]
    chat = {"messages": messages, "tools": [{"function": {"name": "w5"}}], "tool_choice": choice}
    chat["chat_template_kwargs"] = {"extra": "w7"}
    lines = [json.dumps(chat), json.dumps({"custom_id": "a", "body": chat})]
    assert read("\n".join(lines)) == [[5, 6, 7, 8, 9, 10]] * 2


def test_the_prompts_that_a_recording_holds_are_counted(tmp_path):
    recorded = [list(range(5, 45)), list(range(50, 90))]
    write_recording(tmp_path, recorded)
    fill = fill_of({"name": "replay", "path": str(tmp_path)})
    assert fill.num_recorded([*recorded, recorded[0][:20]]) == 3
    assert fill.num_recorded([recorded[0], [*recorded[1], 7], [9, 9, 9]]) == 1
    assert (fill.tail_for(recorded), fill.tail_for([[9, 9, 9]])) == (None, 256)
