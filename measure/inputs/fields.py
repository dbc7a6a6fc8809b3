"""The names that tools give to the parts of a request, and which of them a record has."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

from kvfill.errors import KVFillError
from kvfill.measure.prompt_options import PromptOptions

# Two of these in one record are ambiguous, but for `messages` beside `prompt`.
MAIN_FIELDS = ("messages", "prompt", "prompt_token_ids", "conversations")
# In each of these lists, the first name that a record has counts.
PROMPT_FIELDS = (*MAIN_FIELDS, "body", "input_ids", "turns", "instruction", "text", "text_input")
# In a record that holds a whole run, each of these is a list with an item for each request.
LENGTH_LISTS = ("input_lens", "prompt_lens", "input_lengths")
PROMPT_LENGTHS = (
    *("input_length", "input_len", "input_tokens", "prompt_len", "prompt_tokens"),
    *("prompt_tokens_count", "request_tokens", "contexttokens", "context_tokens", "prompt_length"),
    *("num_prefill_tokens", "num_input_tokens", "num_prompt_tokens", "input_token_count"),
    *("prompt_token_count", "prompttokencount", "inputtokens", "prompttokens", "isl"),
    *LENGTH_LISTS,
)
OUTPUT_LENGTHS = (
    *("output_length", "output_len", "output_tokens", "output_tokens_count", "response_tokens"),
    *("generatedtokens", "completion_tokens", "generated_tokens", "num_decode_tokens"),
    *("num_output_tokens", "num_generated_tokens", "num_generation_tokens"),
    *("num_completion_tokens", "output_token_count", "candidates_token_count"),
    *("candidatestokencount", "outputtokens", "completiontokens", "osl", "output_lens"),
    *("output_lengths", "max_completion_tokens", "max_tokens"),
)
# Anthropic and Bedrock count cached input apart. OpenAI's `prompt_tokens` already includes it.
CACHED_LENGTHS = {
    "input_tokens": ("cache_creation_input_tokens", "cache_read_input_tokens"),
    "inputtokens": ("cachewriteinputtokens", "cachereadinputtokens"),
}
# Each may end with its unit, as `timestamp_ms` does.
TIMES = (
    *("timestamp", "arrived_at", "arrival_time", "arrival", "start_time", "starttime"),
    *("start_times", "request_time", "created_at", "created", "time", "ts", "@timestamp"),
)
SESSIONS = ("session_id", "conversation_id", "sessionid", "session")
# Objects whose own fields are searched for lengths and times, as in `response.usage`.
NESTS = ("usage", "usage_metadata", "usagemetadata", "message", "response", "body", "attributes")
MAX_DEPTH = 8
UNIT_ENDING = re.compile(
    r"_[(\[]?(?:in_)?(?:(?P<s>s|secs?|seconds)|(?P<ms>ms|msec|millis|milliseconds)"
    r"|(?P<us>us|usec|micros|microseconds)|(?P<ns>ns|nanos|nanoseconds))[)\]]?\Z"
)


class Roles(NamedTuple):
    """Which field of a record gives what."""

    prompt: str | None = None
    cached: tuple[str, ...] = ()  # input that the prompt's length leaves out
    outputs: tuple[str, ...] = ()  # the first that holds a length counts
    time: str | None = None
    delay: str | None = None
    session: str | None = None


@lru_cache(maxsize=1024)
def field_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def last_part(name: str) -> str:
    return name.rpartition(".")[2]


def is_length_field(name: str) -> bool:
    return last_part(name) in PROMPT_LENGTHS or name == "in"


def is_prompt_field(key: str, options: PromptOptions) -> bool:
    """Whether this key or column is known to give a prompt, or leads to the one that was named."""
    name = field_name(key)
    if options.prompt_field:
        return f"{field_name(options.prompt_field)}.".startswith(f"{name}.")
    return name in PROMPT_FIELDS or last_part(name) in PROMPT_LENGTHS


def no_such_field(where: str, wanted: str, keys: Iterable[str]) -> KVFillError:
    return KVFillError(f"{where}: there is no field {wanted!r}; it has {_listed(keys)}")


def no_prompt_field(where: str, keys: Iterable[str], options: PromptOptions) -> KVFillError:
    if options.prompt_field:
        return no_such_field(where, options.prompt_field, keys)
    return KVFillError(
        f"{where}: no field is known to hold a prompt or its length, as `prompt`, `messages` and "
        f"`input_tokens` are; it has {_listed(keys)}. Name one with --prompt-field, or give "
        "--prompt-format text for prose"
    )


def named(record: Mapping[str, Any]) -> dict[str, Any]:
    fields = {field_name(key): value for key, value in record.items()}
    if len(fields) < len(record):
        names = sorted(map(field_name, record))
        repeated = next(name for name, other in pairwise(names) if name == other)
        raise ValueError(f"the key {repeated!r} is given twice")
    return fields


def flattened(record: Mapping[str, Any], nests: frozenset[str], depth: int = 0) -> dict[str, Any]:
    """Its fields, and under names such as `usage.prompt_tokens` those of the objects in `nests`."""
    fields = named(record)
    for name in sorted(nests.intersection(fields)) if depth < MAX_DEPTH else ():
        if isinstance(fields[name], dict):
            inner = flattened(fields[name], nests, depth + 1)
            fields |= {f"{name}.{key}": value for key, value in inner.items()}
    return fields


@lru_cache(maxsize=256)
def roles_of(
    names: tuple[str, ...], prompt: str | None, output: str | None, time: str | None
) -> Roles:
    """For a record with a value in each of `names`. The other arguments are the user's choices."""
    # kv-cache-tester's names are too short to mean anything by themselves.
    is_terse = "in" in names and "out" in names
    if prompt:
        prompts = _among(names, [prompt])
    else:
        prompts = _among(names, PROMPT_FIELDS) + _at_any_depth(names, PROMPT_LENGTHS)
        main = [name for name in prompts if name in MAIN_FIELDS]
        if len(main) > 1 and main != ["messages", "prompt"]:
            raise ValueError(f"it has {' and '.join(main)}; choose one with --prompt-field")
        prompts += ["in"] if is_terse else []
    outputs = _at_any_depth(names, OUTPUT_LENGTHS) + (["out"] if is_terse else [])
    times = _at_any_depth(names, TIMES, with_unit=True) + _among(names, ["t"] if is_terse else [])
    found = next(iter(prompts), None)
    beside = found.removesuffix(last_part(found)) if found else ""
    cached = [beside + name for name in CACHED_LENGTHS.get(last_part(found or ""), ())]
    return Roles(
        prompt=found,
        cached=tuple(_among(names, cached)),
        outputs=tuple(_among(names, [output]) if output else outputs),
        time=next(iter(_among(names, [time]) if time else times), None),
        delay=next(iter(_at_any_depth(names, ["delay"], with_unit=True)), None),
        session=next(iter(_among(names, SESSIONS)), None),
    )


def _among(names: tuple[str, ...], known: Iterable[str]) -> list[str]:
    return [name for name in known if name in names]


def _at_any_depth(
    names: tuple[str, ...], known: Iterable[str], with_unit: bool = False
) -> list[str]:
    stems = [UNIT_ENDING.sub("", name) if with_unit else name for name in map(last_part, names)]
    return [name for each in known for name, stem in zip(names, stems, strict=True) if stem == each]


def _listed(keys: Iterable[str]) -> str:
    return ", ".join(repr(key[:40]) for key in list(keys)[:12]) or "none"
