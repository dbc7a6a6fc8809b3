"""Lays a configuration's flags over a command line. All the names of a flag are one."""

import json
import re
from argparse import Action
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TypeAlias

from kvfill.errors import KVFillError
from kvfill.measure.config import Override
from kvfill.measure.engines.options import Option, value_of
from kvfill.text import parse_json

ActionOf: TypeAlias = Callable[[str], Action | None]
SWITCHED = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
}


def laid_over(
    options: Sequence[Option], overrides: Sequence[Override], action_of: ActionOf
) -> list[Option]:
    def identity(flag: str) -> str:
        action = action_of(flag)
        return action.dest if action else flag.lstrip("-")

    result, varied = list(options), set()
    for flag, values, is_varied in overrides:
        name, _, key = flag.partition(".")
        if is_varied and (identity(name), key) in varied:
            raise KVFillError(f"{flag} is varied twice, under two names: give its values together")
        varied |= {(identity(name), key)} if is_varied else set()
        given = [option for option in result if identity(option.name) == identity(name)]
        action = action_of(name)
        spelling = _spelling(name, action)
        if key:
            new = _with_key(given, spelling, key, values)
        else:
            new = [] if values is None else _whole(name, spelling, action, values)
        result = [*(option for option in result if option not in given), *new]
    return result


def _spelling(name: str, action: Action | None) -> str:
    name = name.replace("_", "-")
    if action is None:  # vLLM will say that it does not know it.
        return f"--{name}"
    if re.fullmatch(r"O\d", name):
        return f"-{name}"
    exact = [each for each in action.option_strings if each.lstrip("-") == name]
    begun = [each for each in action.option_strings if each.startswith(f"--{name.lower()}")]
    return [*exact, *begun, *action.option_strings][0]


def _whole(name: str, spelling: str, action: Action | None, values: list[str]) -> list[Option]:
    if not (action and action.nargs == 0 and values):
        return [Option(spelling, [spelling, *values])]
    is_on = SWITCHED.get(" ".join(values).lower())
    if is_on is None:
        raise KVFillError(
            f"{name} is a switch, so it takes true or false, not {' '.join(values)!r}"
        )
    is_negative = spelling.startswith("--no-")
    opposites = [each for each in action.option_strings if each.startswith("--no-") != is_negative]
    return [Option(flag, [flag]) for flag in ([spelling] if is_on else opposites[:1])]


def _with_key(
    given: list[Option], spelling: str, key: str, values: list[str] | None
) -> list[Option]:
    """vLLM joins only keys that are spelled with one name, and then drops the flag's whole JSON."""
    dotted = [option for option in given if option.key]
    if dotted or not given:
        name = dotted[-1].spelling.partition(".")[0] if dotted else spelling
        others = [
            option
            for option in dotted
            if not f"{option.key.rstrip('+')}.".startswith(f"{key.rstrip('+')}.")
        ]
        return others if values is None else [*others, Option(name, [f"{name}.{key}", *values])]
    whole = given[-1]
    content = inner = parse_json(value_of(whole), whole.name)
    *parents, last = key.split(".")
    for parent in parents:
        inner = inner.setdefault(parent, {}) if isinstance(inner, dict) else None
    if not isinstance(inner, dict):
        raise KVFillError(f"{whole.name} has no place for {key}")
    inner.pop(last, None)
    if values is not None:
        inner[last] = " ".join(values)
        with suppress(ValueError):  # As in vLLM, a value is text unless it is JSON.
            inner[last] = json.loads(inner[last])
    return [Option(whole.name, [whole.name, json.dumps(content)])]
