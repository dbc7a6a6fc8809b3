"""Finds the prompt in a record, and checks it: text, token IDs or a chat."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    StrictInt,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    model_validator,
)

from kvfill.errors import KVFillError
from kvfill.measure.inputs.fields import INPUTS, TEXTS, key_of, matching, no_prompt_field
from kvfill.measure.inputs.rows import fields_of
from kvfill.measure.prompt_options import PromptOptions
from kvfill.text import parse_json, problem_text

# What a chat request holds, beside its messages, that a template can see.
CHAT_FIELDS = (
    *("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message"),
)
BODY_FIELDS = (*CHAT_FIELDS, "documents", "response_format", "add_special_tokens")
SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_call": "assistant"}
SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
# Two of these in one record are ambiguous, but for `messages` beside `prompt`.
MAIN_FIELDS = ("messages", "prompt", "prompt_token_ids", "conversations")
# A table holds these as JSON in a cell.
JSON_CELLS = (
    *("messages", "prompt_token_ids", "conversations", "input_ids", "turns"),
    *("tools", "chat_template_kwargs"),
)

Value = TypeVar("Value")


@dataclass(slots=True)
class Prompt:
    """It has one of `text`, `token_ids` and `chat`."""

    where: str
    field: str | None = None  # of its record, that it was found in
    text: str | None = None
    token_ids: list[int] | None = None
    chat: dict[str, Any] | None = None  # as the body of a request to /v1/chat/completions


Role: TypeAlias = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]


class _Record(BaseModel):
    @model_validator(mode="before")
    @classmethod
    def _keys_in_any_case(cls, value: object) -> object:
        return named(value) if isinstance(value, dict) else value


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


def prompt_in(
    record: dict[str, Any], where: str, options: PromptOptions, are_cells: bool
) -> Prompt:
    """`are_cells` says that it is a row of CSV, where every value is text."""
    try:
        is_nested = "." in (options.prompt_field or "")
        flat = {k: v for k, [v] in fields_of([record]).items()} if is_nested else record
        fields = named(flat)
        name = _prompt_field(fields, options.prompt_field)
        if name is None:
            raise no_prompt_field(where, options.prompt_field, flat)
        if name == "body" and isinstance(fields[name], dict):  # a line of an OpenAI batch
            return _batch_prompt(fields[name], where)
        for inner in JSON_CELLS if name in JSON_CELLS else ():
            cell = fields.get(inner)
            if isinstance(cell, str) and (are_cells or inner != name):
                fields[inner] = parse_json(cell, f"{where}: {inner}") if cell else None
        return Prompt(where, name, **_contents(name, fields, options))
    except KVFillError:
        raise
    except ValueError as error:
        raise KVFillError(f"{where}: {error}") from None


def _prompt_field(fields: dict[str, Any], wanted: str | None) -> str | None:
    if wanted:
        names = [name for name in fields if key_of(name) == key_of(wanted)]
    else:
        names = [name for name in TEXTS.split() if name in fields]
        if "body" in names and not isinstance(fields["body"], dict):
            names.remove("body")  # that of a post or a mail, and no request
    found = [name for name in names if fields[name] is not None]
    main = [name for name in found if name in MAIN_FIELDS]
    if len(main) > 1 and main != ["messages", "prompt"]:
        raise ValueError(f"it has {' and '.join(main)}; choose one with --prompt-field")
    if found:
        return found[0]
    if names:
        raise ValueError("its prompt is empty")
    for name in () if wanted else fields:
        if matching([key_of(name)], INPUTS):
            if not isinstance(fields[name], list):
                raise ValueError("it holds a length, and no text")
            return name  # Some tools keep the token IDs under `input_tokens`.
    return None


def _batch_prompt(body: dict[str, Any], where: str) -> Prompt:
    inner = present(body, ("messages", "prompt"))
    if not inner:
        raise ValueError("its body has neither `messages` nor `prompt`")
    prompt = Prompt(where, "body", **_contents(next(iter(inner)), inner, PromptOptions()))
    prompt.chat = prompt.chat and prompt.chat | present(body, BODY_FIELDS)
    return prompt


def named(record: Mapping[str, Any]) -> dict[str, Any]:
    """With its keys in lower case, and underscores for spaces."""
    fields = {_plain_name(key): value for key, value in record.items()}
    if len(fields) < len(record):
        names = list(map(_plain_name, record))
        raise ValueError(f"the key {max(fields, key=Counter(names).__getitem__)!r} is given twice")
    return fields


@lru_cache(maxsize=1024)
def _plain_name(key: str) -> str:
    return re.sub(r"[\s-]+", "_", key.strip().lower())


def _contents(name: str, fields: dict[str, Any], options: PromptOptions) -> dict[str, Any]:
    """A field that can hold several things, such as `prompt`, goes by its value's shape."""
    value = fields[name]
    first = value[0] if isinstance(value, list) and value else None
    if name in ("prompt_token_ids", "input_ids") or isinstance(first, int):
        return {"token_ids": _valid(TOKEN_IDS, value, name)}
    if name == "turns" and isinstance(first, str):
        return {"text": first}
    if name in ("conversations", "turns") or (isinstance(first, dict) and "from" in first):
        return _conversation(_valid(TURNS, value, name), options.all_turns)
    if name == "messages" or isinstance(first, dict):
        messages = [each.model_dump(exclude_unset=True) for each in _valid(MESSAGES, value, name)]
        return {"chat": {"messages": messages, **present(fields, CHAT_FIELDS)}}
    text = _valid(TEXT, value, name)
    if name == "instruction":  # Alpaca's and Dolly's names for what it is about
        for more, about in present(fields, ("input", "context")).items():
            text += f"\n\n{_valid(TEXT, about, more)}" if about else ""
    return {"text": text}


def _conversation(turns: list[_Turn], all_turns: bool) -> dict[str, Any]:
    messages = [
        {"role": SHAREGPT_ROLES.get(turn.role, turn.role or "user"), "content": turn.content or ""}
        for turn in turns
    ]
    questions = [message["content"] for message in messages if message["role"] == "user"]
    if not questions:  # ShareGPT's dumps have some, which are left out with a notice.
        return {"token_ids": []}
    return {"chat": {"messages": messages}} if all_turns else {"text": questions[0]}


def present(fields: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: fields[name] for name in names if fields.get(name) is not None}


def _valid(kind: TypeAdapter[Value], value: object, name: str) -> Value:
    try:
        return kind.validate_python(value)
    except ValidationError as error:
        first = error.errors()[0]
        # The parts with a bracket name a member of a union.
        path = ".".join(str(part) for part in (name, *first["loc"]) if "[" not in str(part))
        raise ValueError(problem_text({**first, "loc": [path]})) from None
