"""Validates JSON against a pydantic model, with errors that name the key and what is accepted."""

import difflib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kvfill.errors import KVFillError
from kvfill.text import problem_text

Model = TypeVar("Model", bound=BaseModel)
# vLLM reads its --config as YAML 1.1, in which numbers such as 1e-3 and 1.0e3 are strings.
EXPONENT_FORM = re.compile(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)[eE][-+]?[0-9]+")


def validate(model: type[Model], given: Mapping[str, Any], where: str) -> Model:
    # As JSON, so that a strict model takes a list for a tuple and a string for a path.
    content = json.loads(json.dumps(dict(given), default=str))
    while True:
        try:
            return model.model_validate_json(json.dumps(content))
        except ValidationError as error:
            problems = error.errors()
        if not sum(_read_as_number(content, problem) for problem in problems):
            explained = "; ".join(_explain(model, problem) for problem in problems)
            raise KVFillError(f"{where}: {explained}")


def _read_as_number(content: Any, problem: Mapping[str, Any]) -> bool:
    """Mend a number that YAML made a string of, only where the model wants a number."""
    text = problem["input"]
    if problem["type"] != "float_type" or not EXPONENT_FORM.fullmatch(str(text)):
        return False
    for step in problem["loc"]:
        with suppress(LookupError, TypeError):  # A union adds its member's name to the path.
            if content[step] == text:
                content[step] = float(text)
                return True
            content = content[step]
    return False


def _explain(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    if problem["type"] == "extra_forbidden":
        return unknown_key(".".join(map(str, problem["loc"])), list(model.model_fields))
    return problem_text(problem)


def unknown_key(key: str, accepted: list[str]) -> str:
    close = difflib.get_close_matches(key.lower()[:100], accepted, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown key {key!r}{hint}, accepted keys: {', '.join(accepted) or 'none'}"
