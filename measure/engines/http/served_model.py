"""Which model a server has, by /v1/models."""

from typing import NamedTuple

from kvfill.errors import KVFillError
from kvfill.measure.engines.http.client import Client


class ModelCard(NamedTuple):
    name: str  # as requests give it
    root: str  # what was loaded
    max_model_len: int | None


def model_card(client: Client, model: str | None) -> ModelCard:
    listed = client.get_json("/v1/models")
    try:
        cards = [
            ModelCard(each["id"], each.get("root") or each["id"], each.get("max_model_len"))
            for each in listed["data"]
        ]
        bases = [
            card for card, each in zip(cards, listed["data"], strict=True) if not each.get("parent")
        ]
        max_model_len = int(bases[0].max_model_len or 0) or None
    except (LookupError, TypeError, AttributeError, ValueError):
        raise client.unexpected("/v1/models", listed) from None
    wanted = [card for card in cards if model in (card.name, card.root)] if model else bases
    if len({card.root for card in wanted}) != 1:
        names = client.quote(", ".join(str(card.name) for card in cards))
        problem = f"has no model {model!r}" if model else "has several models: name one as MODEL"
        raise KVFillError(f"the server at {client.url} {problem}; it serves {names}")
    name, root, own_length = wanted[0]
    return ModelCard(name, client.quote(root), own_length or max_model_len)  # A LoRA has none.
