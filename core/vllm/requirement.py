"""Finds out whether a vLLM has the names that a feature needs, before a model is loaded."""

import dis
import functools
import importlib
import importlib.util
import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import ParamSpec, TypeVar

from kvfill.errors import MissingVLLMError

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
OLDEST, NEWEST = "0.32", "0.36"
TESTED = f"kvfill is tested on vLLM {OLDEST} to {NEWEST}"


@dataclass(frozen=True)
class Feature:
    what: str
    # For each module of vLLM, its names with spaces between. Of `a|b`, one is enough.
    names: Mapping[str, str]
    builds_on: tuple["Feature", ...] = ()

    def lacks(self) -> Iterator[str]:
        for feature in self.builds_on:
            yield from feature.lacks()
        for module, names in self.names.items():
            try:
                owner = importlib.import_module(module)
            except Exception as error:
                yield f"{module} ({str(error).partition(chr(10))[0]})"
                continue
            for choices in (each.split("|") for each in names.split()):
                if not any(_defines(owner, *name.split(".")) for name in choices):
                    yield f"{module}.{choices[0]}"


def require(*features: Feature) -> None:
    if installed_version() is None:
        raise MissingVLLMError(f"vLLM is not installed; {TESTED}")
    for feature in features:
        if lacking := next(feature.lacks(), None):
            raise MissingVLLMError(
                f"{feature.what} cannot work, because vLLM {installed_version()} lacks {lacking}; "
                f"{TESTED}, and `kvfill check` lists what works"
            )


def installed_version() -> str | None:
    if importlib.util.find_spec("vllm") is None:
        return None
    try:
        return str(importlib.import_module("vllm").__version__)
    except Exception as error:
        raise MissingVLLMError(f"vLLM cannot be imported: {error}; {TESTED}") from error


def untested_notice() -> str | None:
    version = installed_version() or ""
    if _release(version) <= _release(NEWEST):
        return None
    return f"vLLM {version} is newer than {NEWEST}, the newest that kvfill is tested on."


def naming_an_untested_vllm(call: Callable[Arguments, Value]) -> Callable[Arguments, Value]:
    """For a call that vLLM makes, whose error only vLLM's log will show."""
    if not (notice := untested_notice()):
        return call

    @functools.wraps(call)
    def noting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Value:
        try:
            return call(*args, **kwargs)
        except Exception as error:
            error.add_note(f"kvfill: {notice}")
            raise

    return noting


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def _defines(owner: object, name: str, *rest: str) -> bool:
    if hasattr(owner, name):
        return not rest or _defines(getattr(owner, name), *rest)
    classes = owner.__mro__ if isinstance(owner, type) else ()
    return any(name in _instance_attributes(each) for each in classes)


@functools.cache
def _instance_attributes(owner: type) -> set[str]:
    """Its fields, and what its constructor assigns. No instance exists yet to be asked."""
    constructor = inspect.unwrap(vars(owner).get("__init__", object))
    steps = dis.get_instructions(constructor) if inspect.isfunction(constructor) else ()
    return {*inspect.get_annotations(owner), *(s.argval for s in steps if s.opname == "STORE_ATTR")}


def members(owner: str, names: str) -> str:
    """For a feature's `names`. It ends in a space, so that several can be added up."""
    return "".join(re.sub(r"\w+", rf"{owner}.\g<0>", name) + " " for name in names.split())
