"""`--vary`, `--configs` and `--starts`: from one command line to a config for each name."""

import itertools
import json
import math
import re
import shlex
from argparse import Action, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from pathlib import Path
from typing import NamedTuple

from kvfill.cli import arguments
from kvfill.cli.config_files import read_config
from kvfill.errors import KVFillError
from kvfill.measure.config import MAX_CONFIGURATIONS, MAX_STARTS
from kvfill.measure.engines.serve_flags import Option, split_options, value_of
from kvfill.text import parse_json

# Of kvfill's own arguments. The others say how to measure, which a ranking needs to be the same.
MAY_DIFFER = {
    *("strategy", "temperature", "top_p", "top_k", "url", "recording", "devices"),
    "price_per_gpu_hour",
}
LONE_NAME = "result"


class Varied(NamedTuple):
    flag: str
    values: list[str]


def add_configuration_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("several configurations")
    group.add_argument(
        "--vary",
        type=_varied,
        action="append",
        metavar="FLAG=A,B",
        help="measure each of these values of a flag, such as tensor-parallel-size=1,2; repeat it "
        "for a grid",
    )
    group.add_argument(
        "--configs", metavar="FILE", help="measure each named set of flags in this YAML or JSON"
    )
    group.add_argument(
        "--starts",
        type=arguments.at_least(1),
        metavar="N",
        help="start each engine N times, in turns, so that intervals cover what differs between "
        "starts (default: 1)",
    )
    group.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="keep each result and one page here; a second run measures only what is missing",
    )
    parser.set_defaults(own_flags=parser._option_string_actions)


def with_varied_flags_joined(words: list[str]) -> list[str]:
    """In `--vary --dtype=a,b`, argparse would see two flags."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--vary"] and "=" in word:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def takes_turns(args: Namespace) -> bool:
    return bool(args.vary or args.configs is not None or args.out or (args.starts or 1) > 1)


def arguments_by_name(args: Namespace) -> dict[str, Namespace]:
    """The command's arguments, as each configuration changes them."""
    if (args.starts or 1) > MAX_STARTS:
        args.refuse(f"argument --starts: the limit is {MAX_STARTS}")
    if not args.vary and args.configs is None:
        return {LONE_NAME: args}
    if args.out is None:
        args.refuse("--vary and --configs need --out DIR, for their results")
    if args.json_path or getattr(args, "csv_path", None):
        args.refuse("each configuration's result is saved in --out, so leave out --json and --csv")
    varied: list[Varied] = args.vary or []
    if len({_option(flag, None).name for flag, _ in varied}) < len(varied):
        args.refuse("argument --vary: a flag is varied twice; give its values together")
    axes = [[(f"{flag}={v or 'default'}", [_option(flag, v)]) for v in vs] for flag, vs in varied]
    if args.configs is not None:
        axes.insert(0, list(_named_sets(args.configs)))
    if (count := math.prod(map(len, axes))) > MAX_CONFIGURATIONS:
        raise KVFillError(f"that makes {count} configurations; the limit is {MAX_CONFIGURATIONS}")
    named = {}
    for choices in itertools.product(*axes):
        name, changed = " ".join(name for name, _ in choices), args
        try:
            for _, options in choices:
                changed = _changed(changed, options)
        except (ValueError, ArgumentTypeError) as error:
            raise KVFillError(f"{name}: {error}") from None
        named[name] = changed
    return named


def _varied(text: str) -> Varied:
    flag, equals, values = (part.strip() for part in text.partition("="))
    if not (equals and values and re.fullmatch(r"-{0,2}[A-Za-z][\w.-]*", flag)):
        raise ArgumentTypeError(f"{text!r} is not a flag and its values, such as block-size=16,32")
    if re.search(r"[{\[]", values):
        raise ArgumentTypeError(f"JSON has commas of its own, so vary {flag} with --configs FILE")
    return Varied(flag.lstrip("-"), list(dict.fromkeys(map(str.strip, values.split(",")))))


def _named_sets(given: str) -> Iterator[tuple[str, list[Option]]]:
    sets = read_config(given)
    if not isinstance(sets, dict) or not sets:
        raise KVFillError(f"{given} must hold names and their flags, as `tp2: -tp 2`")
    for name, flags in sets.items():
        try:
            if not name.strip():
                raise ValueError("a configuration needs a name")
            yield name, _options(flags)
        except ValueError as error:
            raise KVFillError(f"{given}, {name!r}: {error}") from None


def _options(flags: object) -> list[Option]:
    """Flags as in vLLM's own `--config` file, or as on a command line."""
    if flags is None or isinstance(flags, dict):
        return [_option(flag, value) for flag, value in (flags or {}).items()]
    if not isinstance(flags, list | str):
        raise ValueError(f"{flags!r} is a value, and a name needs flags, as `block-size: 32`")
    lines = [flags] if isinstance(flags, str) else flags
    words = [w for line in lines for w in (shlex.split(line) if _is_flag(line) else [_word(line)])]
    return split_options(words)


def _is_flag(line: object) -> bool:
    return isinstance(line, str) and line.lstrip().startswith("-")


def _option(flag: str, value: object) -> Option:
    """One with no words only takes the command line's own away."""
    name, dot, key = flag.strip().lstrip("-").partition(".")
    name = name.replace("_", "-").lower()
    name = f"-{name}" if len(name) <= len("dcp") and name != "url" else f"--{name}"
    if value in (None, "", []):
        return Option(name, [])
    if not dot and (switch := str(value).lower()) in ("true", "false"):
        return Option(name, [name if switch == "true" else _opposite(name)])
    values = value if isinstance(value, list) else [value]
    return Option(name, [f"{name}{dot}{key}", *map(_word, values)])


def _word(value: object) -> str:
    return json.dumps(value, default=str) if isinstance(value, dict | list | bool) else str(value)


def _opposite(flag: str) -> str:
    name = flag.lstrip("-")
    return f"--{name.removeprefix('no-')}" if name.startswith("no-") else f"--no-{name}"


def _changed(args: Namespace, options: list[Option]) -> Namespace:
    changed, for_vllm = copy(args), split_options(args.engine_flags)
    given = {option.name: option for option in for_vllm if not _key_of(option)}
    for option in options:
        if option.name in (*args.own_flags, "--model"):
            _set_own(changed, option, args.own_flags)
            continue
        if _key_of(option) and option.name in given:
            option = given[option.name] = _with_key(given[option.name], option)
        replaced = () if _key_of(option) else (option.name, _opposite(option.name))
        for_vllm = [*(each for each in for_vllm if each.name not in replaced), option]
    changed.engine_flags = [word for option in for_vllm for word in option.words]
    return changed


def _key_of(option: Option) -> str:
    """`method`, of `--speculative-config.method ngram`."""
    return "".join(option.words[:1]).partition("=")[0].partition(".")[2]


def _with_key(whole: Option, part: Option) -> Option:
    """Given a flag's JSON and one of its keys, vLLM would drop the JSON."""
    content = inner = parse_json(value_of(whole), whole.name)
    *parents, key = _key_of(part).split(".")
    for parent in parents:
        inner = inner.setdefault(parent, {}) if isinstance(inner, dict) else None
    if not isinstance(inner, dict):
        raise ValueError(f"{whole.name} has no place for {_key_of(part)}")
    inner[key] = value_of(part)
    with suppress(ValueError):  # As in vLLM, a value is text unless it is JSON.
        inner[key] = json.loads(inner[key])
    return Option(whole.name, [whole.name, json.dumps(content)])


def _set_own(args: Namespace, option: Option, own_flags: Mapping[str, Action]) -> None:
    action = own_flags.get(option.name)
    if action and action.dest not in MAY_DIFFER:
        raise ValueError(f"{option.name} must be the same for all, so give it on the command line")
    parse = action.type if action and callable(action.type) else str
    value = parse(value_of(option)) if option.words else None
    setattr(args, action.dest if action else "model", value)
