"""Finds the prompt in one record, whichever tool wrote it."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictInt,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from kvfill.errors import KVFillError
from kvfill.measure.prompts.options import PromptOptions
from kvfill.text import parse_json

# Two of these in one record are ambiguous, but for `messages` beside `prompt`.
MAIN_FIELDS = ("messages", "prompt", "prompt_token_ids", "conversations")
# The first that a record has is its prompt.
PROMPT_FIELDS = (*MAIN_FIELDS, "body", "input_ids", "turns", "instruction", "text")
PROMPT_LENGTHS = (
    *("input_length", "input_len", "input_tokens", "prompt_len", "prompt_tokens"),
    *("prompt_tokens_count", "request_tokens", "contexttokens"),
)
OUTPUT_LENGTHS = (
    *("output_length", "output_len", "output_tokens", "output_tokens_count", "response_tokens"),
    *("generatedtokens", "completion_tokens", "max_completion_tokens", "max_tokens"),
)
# What a chat request holds, beside its messages, that a template can see.
CHAT_FIELDS = (
    *("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message"),
)
BODY_FIELDS = (*CHAT_FIELDS, "documents", "response_format", "add_special_tokens")
# A table holds these as JSON in a cell.
NESTED_FIELDS = (
    *("messages", "prompt_token_ids", "conversations", "input_ids", "turns"),
    *("tools", "chat_template_kwargs"),
)
SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_call": "assistant"}
SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")

Value = TypeVar("Value")


@dataclass(frozen=True, slots=True)
class Entry:
    """One request. It has one of `text`, `token_ids` and `chat`, or in a trace none."""

    where: str
    field: str | None = None  # of its record, that it was found in
    text: str | None = None
    token_ids: list[int] | None = None
    chat: dict[str, Any] | None = None  # as the body of a request to /v1/chat/completions
    prompt_len: int | None = None  # where it is known without a tokenizer
    output_len: int | None = None

    @property
    def is_length_only(self) -> bool:
        return self.text is None and self.token_ids is None and self.chat is None


@lru_cache(maxsize=1024)
def field_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def prompt_fields(options: PromptOptions) -> tuple[str, ...]:
    wanted = options.prompt_field
    return (field_name(wanted),) if wanted else (*PROMPT_FIELDS, *PROMPT_LENGTHS)


def no_prompt_field(where: str, keys: Iterable[str], options: PromptOptions) -> KVFillError:
    has = ", ".join(repr(key[:40]) for key in list(keys)[:12]) or "none"
    if options.prompt_field:
        return KVFillError(f"{where}: there is no field {options.prompt_field!r}; it has {has}")
    return KVFillError(
        f"{where}: no field is known to hold a prompt, as `prompt`, `messages` and `text` are; "
        f"it has {has}. Name one with --prompt-field, or give --prompt-format text for prose"
    )


def _named(record: Mapping[str, Any]) -> dict[str, Any]:
    fields = {field_name(key): value for key, value in record.items()}
    if len(fields) < len(record):
        names = sorted(map(field_name, record))
        repeated = next(name for name, other in pairwise(names) if name == other)
        raise ValueError(f"the key {repeated!r} is given twice")
    return fields


def _plain_digits(value: object) -> object:
    """pydantic would read "1.000", which is a thousand in much of the world, as one."""
    has_separator = isinstance(value, str) and re.search(r"\d[.,' \xa0]\d{3}", value)
    if has_separator or isinstance(value, bool):
        raise ValueError(f"write {value!r} as a whole number, with no thousands separator")
    return value


Role: TypeAlias = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]


class _Record(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _keys_in_any_case(cls, value: object) -> object:
        return _named(value) if isinstance(value, dict) else value


class _TextPart(_Record):
    type: Literal["text"]
    text: str


class _Message(_Record):
    model_config = ConfigDict(extra="allow")

    role: Role
    content: list[_TextPart] | str | None = None

    @model_validator(mode="after")
    def _says_something(self) -> "_Message":
        if self.content is None and not getattr(self, "tool_calls", None):
            raise ValueError("a message needs `content` or `tool_calls`")
        return self


class _Turn(_Record):
    role: Role = Field("", validation_alias=AliasChoices("from", "role"))
    content: str | None = Field(None, validation_alias=AliasChoices("value", "content", "text"))


TEXT = TypeAdapter(str)
TOKEN_IDS = TypeAdapter(Annotated[list[StrictInt], Field(fail_fast=True)])
MESSAGES = TypeAdapter(Annotated[list[_Message], Field(min_length=1, fail_fast=True)])
TURNS = TypeAdapter(Annotated[list[_Turn], Field(fail_fast=True)])
LENGTH = TypeAdapter(Annotated[int, Field(ge=0, lt=1 << 31), BeforeValidator(_plain_digits)])


def entry_of(record: object, where: str, options: PromptOptions, is_row: bool = False) -> Entry:
    """`is_row` says that it comes from a CSV or TSV file, where every value is text."""
    try:
        if not isinstance(record, dict):
            if options.prompt_field:
                raise no_prompt_field(where, [], options)
            return Entry(where, **_prompt_of("prompt", {"prompt": record}, options))
        fields = {name: value for name, value in _named(record).items() if value is not None}
        if not (name := _prompt_field_of(fields, options)):
            if any(field_name(key) in prompt_fields(options) for key in record):
                raise ValueError("its prompt is empty")
            raise no_prompt_field(where, record, options)
        if name == "body" and isinstance(fields[name], dict):
            return _request_of(fields[name], where)
        for nested in NESTED_FIELDS if name in NESTED_FIELDS else ():
            if isinstance(cell := fields.get(nested), str) and (is_row or nested != name):
                fields[nested] = parse_json(cell, f"{where}: {nested}") if cell else None
        prompt = _prompt_of(name, fields, options)
        output_len = _output_len(fields, is_strict=is_row or name in PROMPT_LENGTHS)
        return Entry(where, name, **prompt, output_len=output_len)
    except KVFillError:
        raise
    except ValueError as error:
        raise KVFillError(f"{where}: {error}") from None


def _prompt_field_of(fields: dict[str, Any], options: PromptOptions) -> str | None:
    given = [name for name in prompt_fields(options) if name in fields]
    if len(given) > 1:
        main = [name for name in given if name in MAIN_FIELDS]
        if len(main) > 1 and main != ["messages", "prompt"]:
            raise ValueError(f"it has {' and '.join(main)}; choose one with --prompt-field")
    if given[:1] == ["body"] and not options.prompt_field and not isinstance(fields["body"], dict):
        del given[0]  # that of a post or a mail, and no request
    return given[0] if given else None


def _request_of(body: dict[str, Any], where: str) -> Entry:
    """A line of an OpenAI batch."""
    if not body.keys() & {"messages", "prompt"}:
        raise ValueError("its body has neither `messages` nor `prompt`")
    request = {name: body[name] for name in ("messages", "prompt", *OUTPUT_LENGTHS) if name in body}
    entry = entry_of(request, where, PromptOptions())
    chat = entry.chat and entry.chat | _present(body, BODY_FIELDS)
    return replace(entry, field="body", chat=chat)


def _prompt_of(name: str, fields: dict[str, Any], options: PromptOptions) -> dict[str, Any]:
    """A field that can hold several things, such as `prompt`, goes by its value's shape."""
    value = fields[name]
    first = value[0] if isinstance(value, list) and value else None
    if name in PROMPT_LENGTHS and not isinstance(value, list):
        return {"prompt_len": _valid(LENGTH, value, name)}
    if name in ("prompt_token_ids", "input_ids") or isinstance(first, int):
        return {"token_ids": _valid(TOKEN_IDS, value, name), "prompt_len": len(value)}
    if name == "turns" and isinstance(first, str):
        return {"text": first}
    if name in ("conversations", "turns") or (isinstance(first, dict) and "from" in first):
        return _conversation(_valid(TURNS, value, name), options.all_turns)
    if name == "messages" or isinstance(first, dict):
        messages = [each.model_dump(exclude_unset=True) for each in _valid(MESSAGES, value, name)]
        return {"chat": {"messages": messages, **_present(fields, CHAT_FIELDS)}}
    text = _valid(TEXT, value, name)
    if name == "instruction":  # Alpaca's and Dolly's names for what it is about
        for more, about in _present(fields, ("input", "context")).items():
            text += f"\n\n{_valid(TEXT, about, more)}" if about else ""
    return {"text": text}


def _conversation(turns: list[_Turn], all_turns: bool) -> dict[str, Any]:
    messages = [
        {"role": SHAREGPT_ROLES.get(turn.role, turn.role or "user"), "content": turn.content or ""}
        for turn in turns
    ]
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if not questions:  # ShareGPT's dumps have some, which are left out with a notice.
        return {"token_ids": [], "prompt_len": 0}
    return {"chat": {"messages": messages}} if all_turns else {"text": questions[0]}


def _output_len(fields: dict[str, Any], is_strict: bool) -> int | None:
    """Beside a prompt in JSON, a key of such a name may hold something else, such as tokens."""
    for name in OUTPUT_LENGTHS:
        if name in fields:
            try:
                return _valid(LENGTH, fields[name], name)
            except ValueError:
                if is_strict:
                    raise
    return None


def _present(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if fields.get(name) is not None}


def _valid(kind: TypeAdapter[Value], value: object, name: str) -> Value:
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        # The parts with a bracket name a member of a union.
        path = ".".join(str(part) for part in (name, *first["loc"]) if "[" not in str(part))
        raise ValueError(f"{path}: {first['msg'].removeprefix('Value error, ')}") from None
