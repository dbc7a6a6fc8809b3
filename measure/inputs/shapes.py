"""The shapes of log that kvfill knows. To add one, declare it here and in docs/inputs.md."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from kvfill.measure.inputs.fields import INPUTS, matching


@dataclass(frozen=True)
class Shape:
    """Fields are listed as in `fields.py`. What a shape does not name goes by the common names."""

    name: str = ""
    marks: str = ""  # A log is of this shape if it has all of these fields.
    input: str = ""
    input_adds: str = ""  # counts beside the input that it leaves out
    output: str = ""
    output_adds: str = ""
    includes: str = ""  # counts that are already in the input or the output
    time: str = ""
    unit: str = ""
    session: str = ""
    response_id: str = ""
    blocks: str = ""
    block_size: str = ""
    # For each field, a regular expression for its values in a request, and in a failed call.
    requests: Mapping[str, str] = field(default_factory=dict)
    failures: Mapping[str, str] = field(default_factory=dict)
    parent: str = ""  # the `session` of the turn before, where that field names a single turn
    turn: str = ""  # its number in its session
    wait_after: str = ""  # from its end to the next turn. The time is then its session's.
    prefix: str = ""  # how much of the session's context it keeps
    totals: str = ""  # the number of requests that a row adds up
    # Its times count from each session's start, so they say nothing of a clock or of other users.
    has_own_times: bool = False


ANTHROPIC_CACHE = "cache_creation_input_tokens cache_read_input_tokens cache_write_input_tokens"
# A log's shape is the first whose marks it has.
TOOLS = (
    Shape(
        "Claude Code",
        marks="session_id type message.usage.input_tokens",
        input="message.usage.input_tokens",
        input_adds=ANTHROPIC_CACHE,
        output="message.usage.output_tokens",
        requests={"type": "assistant"},
    ),
    Shape(
        "LiteLLM",
        marks="call_type prompt_tokens",
        input="prompt_tokens",
        output="completion_tokens",
        includes="*",
        # An answer from its cache never reached a model.
        requests={"call_type": ".*(completion|responses|messages|content|through).*"}
        | {"cache_hit": "false"},
    ),
    Shape(
        "Langfuse",
        marks="usage_details.input",
        input="usage_details.input",
        input_adds="*input*",
        output="usage_details.output",
        output_adds="*output*",
        requests={"type": "generation"},
        failures={"level": "error"},
    ),
    Shape(
        "LangSmith",
        marks="run_type prompt_tokens",
        input="prompt_tokens",
        output="completion_tokens",
        includes="*",
        requests={"run_type": "llm"},  # A chain has the sums of the calls within it.
    ),
    Shape(
        "Bedrock",
        marks="input.input_token_count",
        input="input.input_token_count",
        input_adds="cache_read_input_token_count cache_write_input_token_count",
        output="output.output_token_count",
    ),
    Shape(
        "OpenTelemetry",
        marks="gen_ai.usage.*_tokens",
        input="gen_ai.usage.input_tokens gen_ai.usage.prompt_tokens",
        output="gen_ai.usage.output_tokens gen_ai.usage.completion_tokens",
        includes="*",
        response_id="gen_ai.response.id gen_ai.request.id",
        requests={"gen_ai.operation.name": "chat|text_completion|generate_content"},
    ),
    Shape(
        "OpenRouter",
        marks="tokens_prompt tokens_completion",
        input="tokens_prompt",
        output="tokens_completion",
        includes="tokens_cached tokens_reasoning native_*",
    ),
    Shape("OpenAI's usage export", marks="num_model_requests", totals="num_model_requests"),
    Shape(
        "SGLang",
        marks="request_received_ts prompt_tokens",
        input="prompt_tokens",
        output="completion_tokens",
        includes="cached_tokens reasoning_tokens",
    ),
    Shape(
        "Dynamo",
        marks="request.request_received_ms",
        input="request.replay.input_length request.input_tokens",
        output="request.output_tokens",
        includes="cached_tokens",
        time="request.request_received_ms",
        session="agent_context.session_id",
        blocks="replay.input_sequence_hashes",
        block_size="replay.trace_block_size",
        requests={"event_type": "request_end"},
    ),
    Shape(
        "aiperf",
        marks="metrics.input_sequence_length.value",
        input="metrics.input_sequence_length.value",
        output="metrics.output_sequence_length.value",
        includes="*",
        requests={"metadata.benchmark_phase": "profiling"},
    ),
    Shape(
        "TraceLab",
        marks="prefix_len input_len tool_wait_after_ms",
        input="input_len",
        input_adds="prefix_len",
        prefix="prefix_len",
        unit="ms",
        turn="round_idx",
        wait_after="tool_wait_after_ms",
    ),
    Shape(
        "kv-cache-tester",
        marks="in out",
        input="in",
        output="out",
        time="t",
        unit="s",
        has_own_times=True,
    ),
    Shape("Bailian", marks="parent_chat_id", unit="s", session="chat_id", parent="parent_chat_id"),
    Shape(
        "BurstGPT", marks="timestamp request_tokens", unit="s", failures={"response_tokens": "0"}
    ),
    Shape("Vidur", marks="arrived_at num_prefill_tokens", unit="s"),
    Shape("vLLM", marks="start_times input_lens", unit="s"),
    Shape("Mooncake", marks="timestamp hash_ids", unit="ms"),
    Shape("Mooncake", marks="timestamp input_length", unit="ms"),
    Shape("aiperf", marks="timestamp text_input", unit="ms"),
)
# How each API counts. A log of any other tool may keep the usage of several.
APIS = (
    Shape("OpenAI", input="prompt_tokens", includes="*cache*"),
    Shape("Anthropic", input="input_tokens", input_adds=ANTHROPIC_CACHE),
    Shape(
        "Gemini",
        input="prompt_token_count",
        input_adds="tool_use_prompt_token_count",
        output_adds="thoughts_token_count",
        includes="cached_content_token_count",
    ),
)
COMMON = Shape()


def shape_of(keys: Collection[str]) -> Shape:
    for shape in TOOLS:
        if all(matching(keys, mark) for mark in shape.marks.split()):
            return shape
    return COMMON


def api_of(input_key: str) -> Shape:
    return next((api for api in APIS if matching([input_key], api.input, True)), COMMON)


def input_keys(keys: Collection[str]) -> list[str]:
    """The fields that could hold the input's length, the likeliest first."""
    return matching(keys, shape_of(keys).input) or matching(keys, INPUTS, anywhere=True)


def declared_names() -> str:
    """Every field that some shape reads."""
    names = []
    for shape in (*TOOLS, *APIS):
        nest = shape.input.rpartition(".")[0] if "*" in shape.input_adds else ""
        adds = f"{shape.input_adds} {shape.output_adds}".split()
        names += [f"{nest}.{name}".lstrip(".") for name in adds]
        names += [shape.marks, shape.input, shape.output, shape.time, shape.session, shape.turn]
        names += [shape.response_id, shape.blocks, shape.block_size, *shape.requests]
        names += shape.failures
    return " ".join(names)
