"""Finds the requests in one record, whichever tool wrote it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from kvfill.errors import KVFillError
from kvfill.measure.inputs.contents import BODY_FIELDS, length_of, present, prompt_of
from kvfill.measure.inputs.fields import (
    LENGTH_LISTS,
    NESTS,
    PROMPT_FIELDS,
    Roles,
    field_name,
    flattened,
    is_length_field,
    is_prompt_field,
    last_part,
    named,
    no_prompt_field,
    no_such_field,
    roles_of,
)
from kvfill.measure.inputs.times import Clock
from kvfill.measure.prompt_options import PromptOptions
from kvfill.text import parse_json

# A table holds these as JSON in a cell.
JSON_CELLS = (
    *("messages", "prompt_token_ids", "conversations", "input_ids", "turns"),
    *("tools", "chat_template_kwargs"),
)
DIGITS = re.compile(r"\s*-?\d[\d.,' \xa0]*")
MAX_SUBAGENT_DEPTH = 16


class Blocks(NamedTuple):
    """Prompts that begin with the same IDs begin with the same tokens."""

    ids: list[Any]
    size: int | None  # in tokens, if the file says
    are_local: bool  # The same ID means other tokens in another session.


@dataclass(slots=True)
class Entry:
    """One request. It has one of `text`, `token_ids` and `chat`, or in a trace none."""

    where: str
    field: str | None = None  # of its record, that it was found in
    text: str | None = None
    token_ids: list[int] | None = None
    chat: dict[str, Any] | None = None  # as the body of a request to /v1/chat/completions
    prompt_len: int | None = None  # where it is known without a tokenizer
    output_len: int | None = None
    time: float | None = None  # in the unit of its file's clock
    session: str | None = None
    delay: float | None = None  # in seconds, from the end of its session's previous turn
    is_addition: bool = False  # It holds only what this turn adds to its session's context.
    blocks: Blocks | None = None

    @property
    def is_length_only(self) -> bool:
        return self.text is None and self.token_ids is None and self.chat is None


def is_session(fields: Mapping[str, Any]) -> bool:
    """Whether it is kv-cache-tester's record of a whole session."""
    requests = fields.get("requests")
    first = requests[0] if isinstance(requests, list) and requests else None
    return isinstance(first, dict) and not {"in", "requests"}.isdisjoint(map(field_name, first))


class RecordReader:
    """For all the records of one input. It remembers which fields gave what."""

    def __init__(self, options: PromptOptions) -> None:
        self.options, self.clock = options, Clock(options)
        # As sets that keep their order. An input is the fields that add up to it.
        self.inputs: dict[tuple[str, ...], None] = {}
        self.outputs: dict[str, None] = {}
        self.has_delays = False
        given = options.prompt_field, options.output_field, options.time_field
        self._wanted = [name and field_name(name) for name in given]
        paths = [name.split(".")[:-1] for name in self._wanted if name]
        self._nests = frozenset(NESTS).union(*paths)
        self._named_field_holds_text = False

    def entries(self, record: object, where: str, is_row: bool = False) -> Iterator[Entry]:
        """`is_row` says that it comes from a CSV or TSV file, where every value is text."""
        try:
            if not isinstance(record, dict):
                if self.options.prompt_field:
                    raise no_prompt_field(where, [], self.options)
                yield Entry(where, **prompt_of("prompt", {"prompt": record}, self.options))
                return
            fields = flattened(record, self._nests)
            if is_session(fields):
                requests = _session_requests(fields, where)
            elif not is_row and (lengths := self._list_of_lengths(fields)):
                requests = self._transposed(fields, lengths, where)
            else:
                requests = iter([(where, fields)])
            for where, fields in requests:
                yield self._entry(fields, where, is_row)
        except KVFillError:
            raise
        except ValueError as error:
            raise KVFillError(f"{where}: {error}") from None

    def uses(self, name: str) -> bool:
        """Whether a field of this name could give any part of a request."""
        return roles_of((name,), *self._wanted) != Roles()

    def _entry(self, record: dict[str, Any], where: str, is_row: bool) -> Entry:
        fields = {name: value for name, value in record.items() if value is not None}
        if not self._wanted[0] and not isinstance(fields.get("body"), dict):
            fields.pop("body", None)  # that of a post or a mail, and no request
        roles = roles_of(tuple(fields), *self._wanted)
        if not roles.prompt:
            if any(record[key] is None and is_prompt_field(key, self.options) for key in record):
                raise ValueError("its prompt is empty")
            raise no_prompt_field(where, record, self.options)
        for wanted in () if self.inputs else self._wanted[1:]:
            if wanted and wanted not in record:
                raise no_such_field(where, wanted, record)
        entry = self._prompt(roles.prompt, roles.cached, fields, where, is_row)
        is_strict = is_row or entry.is_length_only or bool(self._wanted[1])
        entry.output_len = self._output_len(roles, fields, is_strict)
        if roles.time:
            entry.time = self.clock.read(fields[roles.time], roles.time, where, fields, is_row)
        if roles.session:
            entry.session = str(fields[roles.session]).strip() or None
        if roles.delay and entry.session:
            self.has_delays = True
            entry.delay = self.clock.delay_in_seconds(fields[roles.delay], roles.delay, where)
        # As aiperf has it: a chat holds its history, and a turn's text or length does not.
        is_whole = entry.chat is not None or entry.delay is None
        entry.is_addition = not is_whole or fields.get("message_mode") == "delta"
        if "hash_ids" in fields:
            entry.blocks = _blocks(fields)
        return entry

    def _prompt(
        self, name: str, cached: tuple[str, ...], fields: dict[str, Any], where: str, is_row: bool
    ) -> Entry:
        value = fields[name]
        if self._is_length(name, value):
            self.inputs[name, *cached] = None
            length = sum(length_of(fields[each], each) for each in (name, *cached))
            return Entry(where, name, prompt_len=length)
        self.inputs[name,] = None
        if name == "body" and isinstance(value, dict):  # a line of an OpenAI batch
            if not (inner := present(value, ("messages", "prompt"))):
                raise ValueError("its body has neither `messages` nor `prompt`")
            entry = Entry(where, name, **prompt_of(next(iter(inner)), inner, PromptOptions()))
            entry.chat = entry.chat and entry.chat | present(value, BODY_FIELDS)
            return entry
        for nested in JSON_CELLS if name in JSON_CELLS else ():
            if isinstance(cell := fields.get(nested), str) and (is_row or nested != name):
                fields[nested] = parse_json(cell, f"{where}: {nested}") if cell else None
        return Entry(where, name, **prompt_of(name, fields, self.options))

    def _is_length(self, name: str, value: object) -> bool:
        if is_length_field(name):
            return not isinstance(value, list)
        if name in PROMPT_FIELDS:
            return False
        if isinstance(value, str):
            # A column of questions may have one that is only a number.
            self._named_field_holds_text |= not DIGITS.fullmatch(value)
            return not self._named_field_holds_text
        return isinstance(value, int | float)

    def _output_len(self, roles: Roles, fields: dict[str, Any], is_strict: bool) -> int | None:
        """Beside a prompt in JSON, a key of such a name may hold something else, such as tokens."""
        for name in roles.outputs:
            try:
                length = length_of(fields[name], name)
            except ValueError:
                if is_strict:
                    raise
            else:
                self.outputs[name] = None
                return length
        return None

    def _list_of_lengths(self, fields: dict[str, Any]) -> str | None:
        """The field, if the record has a list for each field, as `vllm bench serve` saves."""
        prompt, output, _ = self._wanted
        if not prompt:
            return next((n for n in LENGTH_LISTS if isinstance(fields.get(n), list)), None)
        # Any other list of numbers is a prompt's token IDs.
        has_lengths = last_part(prompt) in LENGTH_LISTS or isinstance(
            fields.get(output or ""), list
        )
        return prompt if has_lengths and isinstance(fields.get(prompt), list) else None

    def _transposed(
        self, fields: dict[str, Any], lengths: str, where: str
    ) -> Iterator[tuple[str, dict[str, Any]]]:
        lists = {name: value for name, value in fields.items() if isinstance(value, list)}
        roles, count = roles_of(tuple(lists), lengths, *self._wanted[1:]), len(lists[lengths])
        for name in filter(None, (*roles.outputs[:1], roles.time)):
            if len(lists[name]) != count:
                raise ValueError(f"{lengths} has {count} items, and {name} has {len(lists[name])}")
        used = [lengths, *filter(None, (*roles.outputs[:1], roles.time))]
        for index in range(count):
            yield f"{where}, request {index + 1}", {name: lists[name][index] for name in used}


def _session_requests(
    session: dict[str, Any], where: str, depth: int = 0
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Its requests and its sub-agents', each with what the session says of them all."""
    if depth > MAX_SUBAGENT_DEPTH:
        raise ValueError("its sub-agents are nested too deeply")
    shared = {"session_id": where, "hash_id_scope": "local"}
    shared |= present(session, ("session_id", "block_size", "hash_id_scope"))
    for number, item in enumerate(session["requests"], 1):
        if not isinstance(item, dict):
            raise ValueError(f"request {number} is not an object")
        request, place = shared | named(item), f"{where}, request {number}"
        if "requests" not in request:
            yield place, request
        elif is_session(request):
            inner = list(_session_requests(request, place, depth + 1))
            start, times = request.get("t"), [fields.get("t") for _, fields in inner]
            # No request precedes its sub-agent's start, unless its time counts from there.
            if inner and all(type(t) in (int, float) for t in (start, *times)):
                offset = start if min(times) < start else 0  # type: ignore[type-var, operator]
                for _, fields in inner:
                    fields["t"] += offset
            yield from inner


def _blocks(fields: dict[str, Any]) -> Blocks | None:
    ids, size = fields["hash_ids"], fields.get("block_size")
    if isinstance(ids, str):
        ids = re.findall(r"\w+", ids)
    if not isinstance(ids, list):
        ids = [ids]
    are_local = str(fields.get("hash_id_scope")).strip().lower() == "local"
    return Blocks(ids, size and length_of(size, "block_size"), are_local) if ids else None
