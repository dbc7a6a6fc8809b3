"""A chat that was recorded from a file has the tokens that the server gives it."""

import json

import pytest

from tests.engine.test_serve import serving
from tests.support.engines import flags_for
from tests.support.processes import kvfill

pytestmark = pytest.mark.engine

# Each of its words is a token of the tiny model, and depends on how the server prepares the chat.
TEMPLATE = (
    "{% for tool in tools %}{{ tool.function.name }} w{{ 10 + tool | length }} {% endfor %}"
    "{{ style }} {% for m in messages %}{{ m.role }} {{ m.content }} "
    "{% for call in m.tool_calls %}{{ call.function.arguments.city }} {% endfor %}"
    "{% endfor %}assistant"
)
CALL = {"id": "1", "type": "function", "function": {"name": "w5", "arguments": '{"city": "w9"}'}}
PARTS = [{"type": "text", "text": f"w{word} w{word + 1}"} for word in range(100, 160, 2)]
CHAT = {
    "messages": [
        {"role": "user", "content": PARTS},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": "w30"},
    ],
    "tools": [{"function": {"name": "w5", "parameters": {"type": "object"}}}],
    "chat_template_kwargs": {"style": "w7"},
}


def test_a_chat_with_tools_hits_exactly_through_chat_completions(tiny, tmp_path):
    (file := tmp_path / "chats.jsonl").write_text(json.dumps(CHAT))
    (template := tmp_path / "chat.jinja").write_text(TEMPLATE)
    flags = ["--chat-template", template, "--enable-auto-tool-choice"]
    flags += ["--tool-call-parser", "hermes"]
    out = tmp_path / "recording"
    done = kvfill(
        "record", tiny("llama"), "--prompts", file, "--out", out, *flags_for("llama", *flags)
    )
    assert done.code == 0, done.err
    assert "Read 1 prompt" in done.err

    extra = {"strategy": {"name": "replay", "path": str(out), "on_miss": "prefill"}}
    with serving(tiny("llama"), extra, tmp_path, *flags) as server:
        answers = []
        for chat in (CHAT, CHAT | {"chat_template_kwargs": {"style": "w8"}}):
            with server.open("/v1/chat/completions", chat | {"max_tokens": 2}) as response:
                answers.append(json.load(response))
    hit, miss = (answer["kv_transfer_params"]["kvfill"] for answer in answers)
    assert hit["fidelity"] == "exact"
    assert hit["tokens_filled"] == answers[0]["usage"]["prompt_tokens"] - 1 > 60
    assert miss["tokens_filled"] == 0
