"""Takes apart the records that hold many requests: a session, a whole run, or a batch of spans."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from kvfill.measure.inputs.fields import OUTPUTS, TIMES, key_of, matching
from kvfill.measure.prompt_options import PromptOptions

Placed: TypeAlias = tuple[str, Any]  # a record's place in its file, such as "line 3", and itself
LENGTH_LISTS = ("input_lens", "prompt_lens", "input_lengths")
SPAN_LISTS = ("resourceSpans", "scopeSpans", "spans")
FAILED_SPAN = (2, "STATUS_CODE_ERROR")
HOLDERS = frozenset(("requests", *LENGTH_LISTS, *SPAN_LISTS[:2]))
MAX_SUBAGENT_DEPTH = 16


def requests_in(record: Any, place: str, file: str, options: PromptOptions) -> Iterator[Placed]:
    """Each as an object. It raises `ValueError` for a record that is not what it seems."""
    if not isinstance(record, dict):
        yield place, {"prompt": record}
    elif HOLDERS.isdisjoint(record) and not options.output_field:
        yield place, record
    elif is_session(record):
        yield from _turns(record, place, {"session_id": f"{file}, {place}"})
    elif any(name in record for name in SPAN_LISTS[:2]):
        for number, span in enumerate(_spans(record), 1):
            yield f"{place}, span {number}", span
    else:
        yield from _transposed(record, place, options)


def is_session(record: Mapping[str, Any]) -> bool:
    """Whether it is kv-cache-tester's record of a whole session."""
    requests = record.get("requests")
    first = requests[0] if isinstance(requests, list) and requests else None
    return isinstance(first, dict) and not {"in", "requests"}.isdisjoint(map(key_of, first))


def _turns(
    session: dict[str, Any], place: str, shared: dict[str, Any], depth: int = 0
) -> Iterator[Placed]:
    """Its requests and its sub-agents', each with what the session says of them all."""
    if depth > MAX_SUBAGENT_DEPTH:
        raise ValueError("its sub-agents are nested too deeply")
    own = ("session_id", "block_size", "hash_id_scope")
    shared = {"hash_id_scope": "local"} | shared | {k: session[k] for k in own if session.get(k)}
    for number, item in enumerate(session["requests"], 1):
        if not isinstance(item, dict):
            raise ValueError(f"request {number} is not an object")
        if "requests" not in item:
            yield f"{place}, request {number}", shared | item
        elif is_session(item):
            inner = list(_turns(item, f"{place}, request {number}", shared, depth + 1))
            times: list[Any] = [item.get("t"), *(turn.get("t") for _, turn in inner)]
            # No request precedes its sub-agent's start, unless its time counts from there.
            if all(type(each) in (int, float) for each in times) and min(times) < item["t"]:
                for _, turn in inner:
                    turn["t"] += item["t"]
            yield from inner


def _spans(holder: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """OTLP's JSON has each attribute as {"key": "a", "value": {"intValue": "1"}}."""
    name = next((name for name in SPAN_LISTS if name in holder), None)
    try:
        if name:
            for inner in holder[name]:
                yield from _spans(inner)
            return
        attributes = {
            each["key"]: next(iter(each["value"].values()), None)
            for each in holder.get("attributes", ())
        }
        has_failed = holder.get("status", {}).get("code") in FAILED_SPAN
    except (TypeError, KeyError, AttributeError):
        raise ValueError("its spans are not as OTLP writes them") from None
    yield holder | {"attributes": attributes, "status": "error" if has_failed else "ok"}


def _transposed(record: dict[str, Any], place: str, options: PromptOptions) -> Iterator[Placed]:
    """Of a record with a list for each field, as `vllm bench serve` saves; or else itself."""
    lists = {key_of(name): name for name, value in record.items() if isinstance(value, list)}
    # A named list of numbers is a prompt's token IDs, unless its outputs are a list too.
    named = (
        key_of(options.prompt_field or "") if key_of(options.output_field or "") in lists else ""
    )
    inputs = next((lists[key] for key in (named, *map(key_of, LENGTH_LISTS)) if key in lists), None)
    if inputs is None:
        yield place, record
        return
    count = len(record[inputs])
    for key in matching(lists, f"{OUTPUTS} {TIMES} {key_of(options.output_field or '')}"):
        if len(record[lists[key]]) != count:
            found = f"{lists[key]} has {len(record[lists[key]])}"
            raise ValueError(f"{inputs} has {count} items, and {found}")
    names = [name for name in lists.values() if len(record[name]) == count]
    for index in range(count):
        yield f"{place}, request {index + 1}", {name: record[name][index] for name in names}
