"""Arguments that several commands share."""

import math
import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from kvfill.errors import KVFillError
from kvfill.measure.config import EngineConfig, TimingConfig
from kvfill.measure.results.saving import writable
from kvfill.text import first_problem, parse_json

ConfigType = TypeVar("ConfigType", bound=EngineConfig)
Item = TypeVar("Item")
UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20}


def at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        match = re.fullmatch(r"([0-9]{1,12})([km]?)", text.strip().lower())
        if not match or int(match[1]) * UNITS[match[2]] < least:
            raise ArgumentTypeError(
                f"{text!r} is not a whole number of {least} or more, such as 512 or 2k"
            )
        return int(match[1]) * UNITS[match[2]]

    return count


def length_or_range(text: str) -> int | tuple[int, int]:
    if ".." not in text:
        return at_least(2)(text)
    shortest, longest = map(at_least(2), text.split("..", 1))
    if shortest > longest:
        raise ArgumentTypeError(f"{text!r} must name the shorter length first")
    return shortest, longest


def list_of(parse: Callable[[str], Item]) -> Callable[[str], list[Item]]:
    return lambda text: list(dict.fromkeys(map(parse, text.split(","))))


def positive_number(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number above 0")


def percentile(text: str) -> float:
    try:
        if 1 < (value := float(text.strip().lower().removeprefix("p"))) < 100:
            return value
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a percentile between 1 and 100, such as 99")


def strategy_choice(text: str) -> object:
    """A name or JSON, as the connector's `strategy` key takes it."""
    try:
        return parse_json(text, repr(text)) if text.lstrip().startswith(("{", '"')) else text
    except KVFillError as error:
        raise ArgumentTypeError(str(error)) from None


def output_file(text: str) -> Path:
    try:
        return writable(text)
    except KVFillError as error:
        raise ArgumentTypeError(str(error)) from None


def config_from(args: Namespace, kind: type[ConfigType]) -> ConfigType:
    """Each argument's `dest` is its field's name. One that was not given keeps its default."""
    given = {name: getattr(args, name) for name in kind.model_fields}
    try:
        return kind(**{name: value for name, value in given.items() if value is not None})
    except ValidationError as error:  # What the parser lets by, such as very deep JSON.
        raise KVFillError(first_problem(error)) from None


def default_of(kind: type[EngineConfig], field: str) -> str:
    """For a flag's help. The config alone applies it."""
    return f"(default: {kind.model_fields[field].default:g})"


def add_engine_arguments(parser: ArgumentParser, needs_model: bool = True) -> None:
    parser.add_argument(
        "model",
        metavar="MODEL",
        nargs=None if needs_model else "?",
        help="a name on the hub, or a folder",
    )
    parser.add_argument("--verbose", action="store_true", help="show vLLM's own log")
    parser.set_defaults(engine_flags=[])
    parser.epilog = (
        "Any other flag, given after MODEL, goes to vLLM. A whole `vllm serve` command line, or "
        "`--config FILE`, can stand in place of MODEL."
    )


def add_timing_arguments(
    parser: ArgumentParser, kind: type[TimingConfig], least_repeats: int
) -> None:
    parser.add_argument(
        "--output-len",
        type=at_least(2),
        metavar="TOKENS",
        help=f"tokens that each request generates {default_of(kind, 'output_len')}",
    )
    parser.add_argument(
        "--repeats",
        type=at_least(least_repeats),
        metavar="N",
        help=f"runs of each measurement {default_of(kind, 'repeats')}",
    )
    add_saving_arguments(parser)


def add_saving_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--json", dest="json_path", type=output_file, metavar="FILE", help="write the results"
    )
    parser.add_argument(
        "--html", dest="html_path", type=output_file, metavar="FILE", help="write a report"
    )
