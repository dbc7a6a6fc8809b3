"""Checks what a field holds: text, token IDs, a chat or a length."""

import re
from collections.abc import Iterable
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

from kvfill.measure.inputs.fields import named
from kvfill.measure.prompt_options import PromptOptions
from kvfill.text import problem_text

# What a chat request holds, beside its messages, that a template can see.
CHAT_FIELDS = (
    *("tools", "tool_choice", "chat_template_kwargs", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message"),
)
BODY_FIELDS = (*CHAT_FIELDS, "documents", "response_format", "add_special_tokens")
SHAREGPT_ROLES = {"human": "user", "observation": "tool", "function_call": "assistant"}
SHAREGPT_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant")
MAX_LENGTH = 1 << 31

Value = TypeVar("Value")


def _plain_digits(value: object) -> object:
    """pydantic would read "1.000", which is a thousand in much of the world, as one."""
    if isinstance(value, str) and re.fullmatch(r"\s*\d+(\.\d+)?[eE]\+?\d+\s*", value):
        return float(value)  # as R writes 100000
    has_separator = isinstance(value, str) and re.search(r"\d[.,' \xa0]\d{3}", value)
    if has_separator or isinstance(value, bool):
        raise ValueError("write it as a whole number, with no thousands separator")
    return value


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
LENGTH = TypeAdapter(Annotated[int, Field(ge=0, lt=MAX_LENGTH), BeforeValidator(_plain_digits)])


def length_of(value: object, name: str) -> int:
    # Most are plain, and a trace has millions.
    if type(value) is int and 0 <= value < MAX_LENGTH:
        return value
    return _valid(LENGTH, value, name)


def prompt_of(name: str, fields: dict[str, Any], options: PromptOptions) -> dict[str, Any]:
    """A field that can hold several things, such as `prompt`, goes by its value's shape."""
    value = fields[name]
    first = value[0] if isinstance(value, list) and value else None
    if name in ("prompt_token_ids", "input_ids") or isinstance(first, int):
        return {"token_ids": _valid(TOKEN_IDS, value, name), "prompt_len": len(value)}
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
        return {"token_ids": [], "prompt_len": 0}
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
