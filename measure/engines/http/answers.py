"""Reads one request's stream of chunks, once the timing is over."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from kvfill.measure.engines.http.client import COMPLETIONS, Client, ServerError
from kvfill.measure.engines.http.load import LoadGenerator

Reads: TypeAlias = Sequence[tuple[float, bytes]]  # a stream's bytes, and when each piece came


class Arrival(NamedTuple):
    time: float
    num_tokens: int
    num_chunks: int


@dataclass
class Answer:
    arrivals: list[Arrival] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # if they were asked for
    receipt: dict[str, Any] | None = None
    fingerprint: str = ""
    finish_reason: str | None = None
    uncounted: int = 0  # tokens that the last chunk shows, and no other did


class UncountedTokens(ServerError):
    """A chunk that does not say how many tokens it has counts as one, and some had more."""


def read_answers(load: LoadGenerator, may_go_uncounted: float = 0.0) -> list[Answer]:
    """Of every request. `may_go_uncounted` is a share of the tokens."""
    answers, asked = [], 0
    for request, reads, has_ended in zip(load.requests, load.reads, load.finished, strict=True):
        answers.append(
            read_answer(request.client, reads, request.output_len if has_ended else None)
        )
        asked += request.output_len if has_ended else 0
        reads.clear()
    if sum(abs(answer.uncounted) for answer in answers) > may_go_uncounted * asked:
        raise UncountedTokens(
            f"the server at {load.front_ends.first.url} puts several tokens in a chunk, and does "
            "not say how many: it must honour stream_options.continuous_usage_stats"
        )
    return answers


def read_answer(client: Client, reads: Reads, max_tokens: int | None) -> Answer:
    """`max_tokens` is None for a stream that the client cut."""
    answer, rest, total = Answer(), b"", 0
    for time, data in reads:
        *lines, rest = (rest + data).split(b"\n")
        totals = [total]
        for line in lines:
            if line.startswith(b"data:") and (text := line[5:].strip()) != b"[DONE]":
                try:
                    totals.append(_add_chunk(client, answer, text, totals[-1]))
                except (LookupError, TypeError, AttributeError):
                    raise client.unexpected(COMPLETIONS, text) from None
        if chunks := sum(after > before for before, after in itertools.pairwise(totals)):
            answer.arrivals.append(Arrival(time, totals[-1] - total, chunks))
        total = totals[-1]
    if max_tokens is None:
        return answer
    if not total:
        raise client.unexpected(COMPLETIONS, reads[0][1] if reads else "an empty stream")
    if total + answer.uncounted != max_tokens:
        why = client.quote(answer.finish_reason or "the stream just ended")
        raise ServerError(
            f"the server at {client.url} gave a request {total} tokens, and {max_tokens} were "
            f"asked for ({why})"
        )
    return answer


def _add_chunk(client: Client, answer: Answer, text: bytes, total: int) -> int:
    """Returns the request's tokens so far."""
    chunk = client.parse(text, COMPLETIONS)
    if error := chunk.get("error"):
        words = client.quote(error.get("message") if isinstance(error, dict) else error)
        raise ServerError(f"the server at {client.url} failed a request: {words}")
    answer.fingerprint = str(chunk.get("system_fingerprint") or answer.fingerprint)
    if receipt := (chunk.get("kv_transfer_params") or {}).get("kvfill"):
        answer.receipt = dict(receipt.items())
    counted = (chunk.get("usage") or {}).get("completion_tokens")
    if not chunk["choices"]:
        answer.uncounted = 0 if counted is None else counted - total
        return total
    choice = chunk["choices"][0]
    answer.finish_reason = choice.get("finish_reason") or answer.finish_reason
    answer.token_ids += choice.get("token_ids") or ()
    return int(total + len(choice.get("token_ids") or [0]) if counted is None else counted)
