"""The bodies of the completions that a measurement asks for."""

import itertools
import json
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from kvfill.measure.engines.http.front_ends import Route
from kvfill.measure.engines.http.load import Request
from kvfill.measure.engines.http.ranks import spread


def prompt_text(prompt: list[int]) -> bytes:
    return json.dumps(prompt, separators=(",", ":")).encode()


class Bodies:
    """What `sampling` leaves out, the server chooses, as it does for any request."""

    def __init__(self, model: str, sampling: Mapping[str, float]) -> None:
        self._shared = {"model": model, **sampling, "ignore_eos": True}
        self._salts = map(f"{secrets.token_hex(8)}-{{}}".format, itertools.count())

    def new_salt(self) -> str:
        """Only requests with the same salt read each other's blocks from the prefix cache."""
        return next(self._salts)

    def fields(self, max_tokens: int) -> dict[str, object]:
        return self._shared | {"max_tokens": max_tokens}

    def streaming(self, max_tokens: int, counts_each_chunk: bool) -> dict[str, object]:
        """Counting the tokens in each chunk about doubles the front end's work."""
        options = {"include_usage": True, "continuous_usage_stats": counts_each_chunk}
        return self.fields(max_tokens) | {"stream": True, "stream_options": options}

    def request(
        self, fields: Mapping[str, Any], prompt: bytes, length: int, route: Route
    ) -> Request:
        """It has a salt of its own, unless `fields` names one."""
        opening = json.dumps({"cache_salt": self.new_salt(), **fields})[:-1] + ', "prompt": '
        return Request(
            route.client,
            [opening.encode(), prompt, b"}"],
            route.headers,
            length,
            fields["max_tokens"],
        )

    def batch(
        self,
        fields: Mapping[str, object],
        prompts: Sequence[bytes],
        lengths: Sequence[int],
        routes: Sequence[Route],
    ) -> list[Request]:
        ranks = spread(lengths, len(routes))
        return [
            self.request(fields, prompt, length, routes[rank])
            for prompt, length, rank in zip(prompts, lengths, ranks, strict=True)
        ]
