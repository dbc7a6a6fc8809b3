"""Validates JSON against a pydantic model, with errors that name the key and what is accepted."""

import difflib
import json
import reprlib
from collections.abc import Mapping
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from kvfill.errors import KVFillError

Model = TypeVar("Model", bound=BaseModel)


def validate(model: type[Model], given: Mapping[str, Any], where: str) -> Model:
    try:
        # As JSON, so that a strict model takes a list for a tuple and a string for a path.
        return model.model_validate_json(json.dumps(dict(given), default=str))
    except ValidationError as error:
        problems = [_explain(model, problem) for problem in error.errors()]
        raise KVFillError(f"{where}: {'; '.join(problems)}") from None


def _explain(model: type[BaseModel], problem: Mapping[str, Any]) -> str:
    key = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        return unknown_key(key, list(model.model_fields))
    if problem["type"] == "missing":
        return f"{key!r} is required"
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if not key:
        return str(message)
    given = "null" if problem["input"] is None else reprlib.repr(problem["input"])
    return f"{key!r} {message}, not {given}"


def unknown_key(key: str, accepted: list[str]) -> str:
    close = difflib.get_close_matches(key.lower()[:100], accepted, n=1)
    hint = f" (did you mean {close[0]!r}?)" if close else ""
    return f"unknown key {key!r}{hint}, accepted keys: {', '.join(accepted) or 'none'}"
