"""Makes a command's flags from its config, which alone has their types, limits and defaults."""

import reprlib
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from kvfill.errors import KVFillError
from kvfill.measure.for_cli import Flag, flags_in, writable
from kvfill.text import first_problem

ConfigType = TypeVar("ConfigType", bound=BaseModel)


def add_flags(parser: ArgumentParser, config: type[BaseModel]) -> dict[str | None, Any]:
    """Returns the groups of flags, by their titles."""
    groups: dict[str | None, Any] = {None: parser}
    for name, (field_name, flag) in flags_in(config).items():
        field = config.model_fields[field_name]
        meaning = flag.meaning.replace("%", "%%")
        options: dict[str, Any] = {"action": "store_true"}
        if flag.metavar:
            options = {
                "action": "append" if flag.repeats else "store",
                "metavar": flag.metavar,
                "type": _reader(field.rebuild_annotation(), flag, field_name.endswith("_path")),
                "required": field.is_required(),
            }
            if isinstance(field.default, int | float) and "(default" not in meaning:
                meaning += f" (default: {field.default:g})"
        if flag.group not in groups:
            groups[flag.group] = parser.add_argument_group(flag.group)
        groups[flag.group].add_argument(
            *filter(None, (name, flag.short)),
            dest=field_name,
            default=None,
            help=meaning,
            **options,
        )
    return groups


def add_model(parser: ArgumentParser, is_needed: bool = True) -> None:
    nargs = None if is_needed else "?"
    parser.add_argument(
        "model", metavar="MODEL", nargs=nargs, help="a name on the hub, or a folder"
    )
    parser.set_defaults(engine_flags=[])
    parser.epilog = (
        "Any other flag, given after MODEL, goes to vLLM. A whole `vllm serve` command line, or "
        "`--config FILE`, can stand in place of MODEL."
    )


def given_fields(args: Namespace, config: type[BaseModel]) -> dict[str, Any]:
    """A flag that was not given keeps its field's default."""
    values = {name: getattr(args, name, None) for name in config.model_fields}
    return {name: value for name, value in values.items() if value is not None}


def config_from(args: Namespace, config: type[ConfigType]) -> ConfigType:
    try:
        return config(**given_fields(args, config))
    except ValidationError as error:  # of flags that do not go together
        raise KVFillError(first_problem(error)) from None


def _reader(annotation: Any, flag: Flag, is_output: bool) -> Callable[[str], object]:
    def read(text: str) -> object:
        try:
            value = TypeAdapter(annotation).validate_python([text] if flag.repeats else text)
            return writable(value) if is_output else value[0] if flag.repeats else value
        except ValidationError as error:
            problem = first_problem(error, with_field=False).replace("Input should", "it should")
            raise ArgumentTypeError(f"{reprlib.repr(text)}: {problem}") from None
        except KVFillError as error:
            raise ArgumentTypeError(str(error)) from None

    return read
