"""The names that tools give to the parts of a request, and how a file's names are matched."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from functools import lru_cache

from kvfill.errors import KVFillError

# Each list below is in order of preference. A `*` stands for any letters, and a `~` for the unit
# that a name may end with.
TEXTS = (
    "messages prompt prompt_token_ids conversations body input_ids turns instruction text "
    "text_input"
)
INPUTS = (
    "input_length input_len input_tokens prompt_len prompt_tokens prompt_tokens_count "
    "request_tokens context_tokens prompt_length num_prefill_tokens num_input_tokens "
    "num_prompt_tokens input_token_count prompt_token_count isl input_lens prompt_lens "
    "input_lengths tokens_prompt tokens_in tokens_input tokens.input token_count.prompt "
    "input_sequence_length prompt_eval_count usage.input"
)
OUTPUTS = (
    "output_length output_len output_tokens output_tokens_count response_tokens generated_tokens "
    "completion_tokens num_decode_tokens num_output_tokens num_generated_tokens "
    "num_generation_tokens num_completion_tokens output_token_count candidates_token_count osl "
    "output_lens output_lengths tokens_completion tokens_out tokens_output tokens.output "
    "token_count.completion output_sequence_length eval_count usage.output"
)
OUTPUT_LIMITS = "max_completion_tokens max_tokens"
TOTALS = "total_tokens total_token_count tokens_total tokens.total usage*.total token_count.total"
REQUEST_COUNTS = "*requests* *request_count *calls call_count invocations count request.n body.n"
# A row of one request may say how busy the server was, or how often it called a tool.
NO_REQUEST_COUNTS = re.compile(
    r"limit|max|remain|concurr|active|running|waiting|queue|pending|flight|per|tool|search"
    r"|size|start"
)
STARTS = (
    "arrived_at~ arrival_time~ arrival~ start_time~ start_ts~ start_timestamp~ started_at~ "
    "request_start~ request_start_time~ request_received~ request_received_ts~ received_at~ "
    "request_created_at~"
)
MOMENTS = "timestamp~ ts~ @timestamp date_time created_at~ created~"
TIMES_OR_DURATIONS = "request_time~ time~"
ENDS = (
    "end_time~ end_ts~ end_timestamp~ ended_at~ finished_at~ finish_time~ completed_at~ "
    "request_end~ request_finished_ts~ logged_at~"
)
LATENCIES = (
    "latency~ e2e_latency~ latency.e2e request_latency~ total_latency~ duration~ total_duration~ "
    "request_duration~ elapsed~ elapsed_time~ response_time~ total_time~"
)
SESSIONS = "session_id conversation_id conversation.id session.id session"
RESPONSE_IDS = (
    "message.id response.id response_id generation_id completion_id request_id span_id id"
)
MODELS = "model model_id model_name model_permaslug"
STATUSES = (
    "status status_code status.code status.status_code response_code response_status http_status "
    "http_status_code outcome finish_reason level"
)
KINDS = "type kind event event_type call_type request_type object operation endpoint path route url"
ERRORS = "error errors error_code error_message error_type error.type exception is_error failed"
SUCCESSES = "success ok succeeded"
SHARING = "hash_ids block_size hash_id_scope delay~ message_mode"
TIMES = f"{STARTS} {MOMENTS} {TIMES_OR_DURATIONS} {ENDS}"
# Counts that may be a part of a length, or be meant to be added to it.
INPUT_PARTS = re.compile(r"cache|prefix|reused|history")
CONTEXT_PARTS = re.compile(r"(.*\.)?(num|n)?(system|context|shared)(prompt)?(tokens|len|length)")
OUTPUT_PARTS = re.compile(r"reasoning|thought|thinking")
COUNTS_TOKENS = re.compile(
    r"tok|(len|length|count|read|write|creation|cached|hits?"
    r"|prefix|reasoning|thoughts|thinking)\Z"
)
COUNTS_NO_TOKENS = re.compile(r"max|budget|limit|cost|price|usd|percent|(rate|ratio|pct|time)\Z")
# Anthropic splits `cache_creation_input_tokens` by how long the cache lasts.
SUBDIVISIONS = "cachecreation.ephemeral"

# Counts of tokens have such plain names that they are taken at any depth. A time, a status or an
# ID describes the request only at the top, or within one of these.
NESTS = (
    "usage|usagemetadata|usagedetails|message|response|request|result|body|attributes|metadata|meta"
    "|metrics|timing|timings|genai|http|event"
)
UNIT_WORDS = {
    "s": "s|secs?|seconds",
    "ms": "ms|msec|millis|milliseconds",
    "us": "us|usec|micros|microseconds",
    "ns": "ns|nanos?|nanoseconds",
}
UNIT_ENDING = rf"(unix|epoch)?[(\[]?(in)?({'|'.join(UNIT_WORDS.values())}|utc)?[)\]]?"
# What tools write where they have no value.
PLACEHOLDERS = (
    "",
    "-",
    "--",
    "null",
    "none",
    "nil",
    "nan",
    "n/a",
    "na",
    "#n/a",
    "\\n",
    "undefined",
)


@lru_cache(maxsize=4096)
def key_of(name: str) -> str:
    """The same for `promptTokens`, `Prompt Tokens` and `PROMPT_TOKENS`."""
    return re.sub(r"[\s_-]+", "", unicodedata.normalize("NFKC", name).lower())


@lru_cache(maxsize=1024)
def pattern_of(names: str, anywhere: bool = False) -> re.Pattern[str]:
    """It matches the whole key of a field that has one of these names."""
    choices = "|".join(re.escape(key_of(name)) for name in names.split())
    choices = choices.replace(r"\*", "[^.]*").replace(r"\~", UNIT_ENDING)
    nest = "[^.]*" if anywhere else NESTS
    return re.compile(rf"(({nest})\.)*({choices or '(?!)'})")


def matching(keys: Iterable[str], names: str, anywhere: bool = False) -> list[str]:
    """In the order of the names, and for each name the outermost first."""
    found = sorted(filter(pattern_of(names, anywhere).fullmatch, keys), key=_depth)
    patterns = [pattern_of(name, anywhere) for name in names.split()] if found else []
    return list(dict.fromkeys(key for each in patterns for key in found if each.fullmatch(key)))


def _depth(key: str) -> tuple[int, str]:
    return key.count("."), key


def is_part(key: str) -> bool:
    if CONTEXT_PARTS.fullmatch(key):
        return not pattern_of(INPUTS, anywhere=True).fullmatch(key)
    is_named_so = INPUT_PARTS.search(key) or OUTPUT_PARTS.search(key)
    counts_tokens = COUNTS_TOKENS.search(key) and not COUNTS_NO_TOKENS.search(key)
    return bool(is_named_so and counts_tokens and SUBDIVISIONS not in key)


def terms_of(flag: str | None) -> list[str]:
    """The fields of a sum such as `a+b`."""
    return [term.strip() for term in flag.split("+")] if flag else []


def unit_in(name: str) -> str | None:
    """As in `timestamp_ms`, `durationMs` and `Time (s)`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    _, *others = re.findall(r"[^\W_]+", spaced) or [""]
    last = others[-1] if others else ""
    return next((unit for unit, words in UNIT_WORDS.items() if re.fullmatch(words, last)), None)


def no_such_field(where: object, wanted: str, names: Iterable[str]) -> KVFillError:
    return KVFillError(f"{where}: there is no field {wanted!r}; it has {listed(names)}")


def no_prompt_field(where: object, wanted: str | None, names: Collection[str]) -> KVFillError:
    if wanted:
        return no_such_field(where, terms_of(wanted)[0], names)
    parts = [name for name in names if is_part(key_of(name))]
    sums = f" (a length that leaves out {listed(parts)} needs a sum, as in A+B)" if parts else ""
    return KVFillError(
        f"{where}: no field is known to hold a prompt or its length, as `prompt`, `messages` and "
        f"`input_tokens` are; it has {listed(names)}. Name one with --prompt-field{sums}, or give "
        "--prompt-format text for prose"
    )


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(name[:60]) for name in list(names)[:20]) or "none"
