"""A few short requests, which show what a server is and does."""

import itertools
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from pydantic import TypeAdapter, ValidationError

from kvfill.core.recording.replay.texts import Texts
from kvfill.measure.backend import PrefillRules, tail_params
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.http.answers import read_answers
from kvfill.measure.engines.http.caveats import ServerKind
from kvfill.measure.engines.http.client import COMPLETIONS, Client, ServerError
from kvfill.measure.engines.http.front_ends import METRICS_LAG_SECONDS, FrontEnds, Route
from kvfill.measure.engines.http.load import LoadGenerator, to_the_end
from kvfill.measure.engines.http.metrics import Metrics
from kvfill.measure.engines.http.observed import Accounts
from kvfill.measure.engines.http.requests import Bodies, prompt_text
from kvfill.measure.inputs.workload import random_prompts

SMALLEST_VOCABULARY = 64
PROBE_REQUESTS, PROBE_TOKENS = 8, 8


class ServerFacts(NamedTuple):
    accounts: Accounts
    strategy: str | None  # as a receipt names it
    fingerprint: str
    vocab_size: int
    metrics: Metrics  # afterwards; empty if they are not to be believed
    caveats: list[Caveat]
    texts: Texts | None  # that `real` stitches
    takes_tails: bool
    prefill_rules: PrefillRules | None


def probe(front_ends: FrontEnds, bodies: Bodies) -> ServerFacts:
    client, before = front_ends.first, front_ends.agreed_metrics()
    lengths = [2 * PROBE_TOKENS] * max(PROBE_REQUESTS, len(front_ends.routes))
    texts = list(map(prompt_text, random_prompts(SMALLEST_VOCABULARY, lengths, (0,))))
    # No endpoint tells the vocabulary's size, but every generated token lies within it. Sampled
    # ones could be the padding at its end, so these are greedy.
    fields = bodies.streaming(PROBE_TOKENS, True) | {"return_token_ids": True, "temperature": 0}
    fields |= tail_params(1)  # A server's own tail could cover these prompts whole.
    requests = bodies.batch(fields, texts, lengths, front_ends.routes)
    load = LoadGenerator(front_ends, requests, expects_refusals=True)
    load.run(to_the_end)
    answers = list(itertools.compress(read_answers(load), load.finished))
    lengths = lengths[: len(answers)]
    receipts = [_repeat_one_token(route, bodies) for route in front_ends.routes]
    receipt, passages = receipts[0], [(each or {}).get("passages") for each in receipts]

    after = _counting(front_ends, before, len(lengths) * PROBE_TOKENS)
    caveats = []
    if not after:
        is_vllms = before is None or before
        fault = "counts only some of its requests" if is_vllms else "is not vLLM's, or is off"
        caveats.append(ServerKind.ROUTER(fault=fault))
        front_ends.distrust()
    if passages.count(passages[0]) < len(passages):
        caveats.append(ServerKind.OTHER_PASSAGES())
    accounts = Accounts(answers, lengths, after.since(before) if after and before else after)
    receipt = next(iter(accounts.receipts), receipt)
    highest = max(token for each in answers for token in (*each.token_ids, SMALLEST_VOCABULARY))
    return ServerFacts(
        accounts=accounts,
        strategy=client.quote(receipt.get("strategy")) if receipt else None,
        fingerprint=client.quote(answers[0].fingerprint or "none"),
        vocab_size=1 << (highest.bit_length() - 1),
        metrics=after,
        caveats=caveats,
        texts=_texts(client, passages[0]) if passages[0] else None,
        takes_tails="uncached_prompt_tokens" in (receipt or {}),
        prefill_rules=_prefill_rules(client, (receipts[0] or {}).get("scheduler")),
    )


def _texts(client: Client, content: Any) -> Texts:
    try:
        return Texts.from_json(content)
    except (LookupError, TypeError, ValueError, ArithmeticError):
        raise client.unexpected(COMPLETIONS, content) from None


def _prefill_rules(client: Client, content: Any) -> PrefillRules | None:
    try:
        return None if content is None else TypeAdapter(PrefillRules).validate_python(content)
    except ValidationError:
        raise client.unexpected(COMPLETIONS, content) from None


def _repeat_one_token(route: Route, bodies: Bodies) -> Mapping[str, Any] | None:
    """Returns its receipt, which vLLM 0.32 gives only to a request that is not streamed.

    Any drafter drafts for it, and the Rust front end shows no speculation before the first draft.
    """
    client, token = route.client, [SMALLEST_VOCABULARY - 1]
    body = bodies.fields(PROBE_TOKENS) | {"temperature": 0, "cache_salt": bodies.new_salt()}
    body |= {"prompt": token * 2 * PROBE_TOKENS, "allowed_token_ids": token}
    body |= {"kv_transfer_params": {"kvfill": {"passages": True, "scheduler": True}}}
    with suppress(ServerError, LookupError, TypeError):
        data = client.run(lambda session: client.read(session, COMPLETIONS, body, route.headers))
        return {**client.parse(data, COMPLETIONS)["kv_transfer_params"]["kvfill"]}
    return None


def _counting(front_ends: FrontEnds, before: Metrics | None, num_tokens: int) -> Metrics:
    """The metrics, if every scrape is of the same servers and they have counted these tokens."""
    deadline = time.monotonic() + METRICS_LAG_SECONDS
    while before is not None and (after := front_ends.agreed_metrics()):
        if after.since(before).total("generation_tokens") >= num_tokens:
            return after
        if time.monotonic() > deadline:
            break
        time.sleep(0.2)
    return Metrics()
