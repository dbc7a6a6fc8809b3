"""The user's own `vllm serve` line, as a result keeps it. Results get shared."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kvfill import CONNECTOR_NAMES
from kvfill.measure.engines.options import Option, value_of, words_of
from kvfill.measure.engines.overrides import ActionOf
from kvfill.measure.results.serve_line import secret

SECRET_FLAGS = {"api_key": "VLLM_API_KEY", "hf_token": "HF_TOKEN"}
# Within a flag's JSON, as a connector's store or a model's loader may need.
SECRET_KEY = (
    r"(?i:[\w.-]*(?:password|passwd|secret|credential|(?:api|access|private)[_-]?key)[\w-]*"
    r"|(?:\w*(?:auth|access|hf|session)_)?token)"
)
SECRET_VALUE = re.compile(rf'("({SECRET_KEY})"\s*:\s*")(?:[^"\\]|\\.)+')
URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/@\s]+(?=@)")


def without_secrets(options: Sequence[Option], action_of: ActionOf) -> list[Option]:
    shown = []
    for option in options:
        action, key = action_of(option.name), option.key.rpartition(".")[2]
        variable = (
            key
            if re.fullmatch(SECRET_KEY, key)
            else SECRET_FLAGS.get(action.dest if action else "")
        )
        if variable:
            numbers = range(1, 1 + len(option.values))
            words = [
                option.spelling,
                *(secret(variable + (f"_{n}" if n > 1 else "")) for n in numbers),
            ]
        else:
            words = list(map(_redacted, option.words))
        shown.append(Option(option.name, words))
    return shown


def _redacted(word: str) -> str:
    word = SECRET_VALUE.sub(lambda found: found[1] + secret(found[2]), word)
    return URL_PASSWORD.sub(lambda found: found[1] + secret("URL_PASSWORD"), word)


def serve_args(
    model: str, options: Sequence[Option], needed: Mapping[str, Sequence[str]]
) -> tuple[list[str], str | None]:
    """Also how they differ from what was given. `needed` are flags to add, by their reasons."""
    words, notes = [model], []
    transfer = [option for option in options if option.name.startswith("--kv-transfer")]
    fills = any(name in word for word in words_of(transfer) for name in CONNECTOR_NAMES)
    words += words_of([option for option in options if not (fills and option in transfer)])
    if fills:
        notes.append("the connector that fills the cache is left out, as its answers are not real")
        words += _other_connectors(transfer[-1])
    for why, flag in needed.items():
        notes.append(f"{flag[0]} is added, as {why}")
        words += flag
    return words, "; ".join(notes) or None


def _other_connectors(option: Option) -> list[str]:
    """Those beside it in a MultiConnector."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        config = json.loads(value_of(option))
        extra = config["kv_connector_extra_config"]
        others = [
            each for each in extra["connectors"] if each.get("kv_connector") not in CONNECTOR_NAMES
        ]
        if others:
            extra["connectors"] = others
            return [option.name, json.dumps(config)]
    return []
