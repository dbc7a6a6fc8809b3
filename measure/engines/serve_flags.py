"""Reads a `vllm serve` command line with vLLM's parsers, and sets its front end's flags apart."""

from __future__ import annotations

import re
from argparse import Action, Namespace
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, NoReturn

from kvfill.core.vllm.requirement import require
from kvfill.errors import KVFillError
from kvfill.measure.config import Override
from kvfill.measure.engines.compat import flags_of
from kvfill.measure.engines.features import FRONT_END_FLAGS
from kvfill.measure.engines.options import Option, split_options, value_of, words_of
from kvfill.measure.engines.overrides import laid_over
from kvfill.measure.engines.own_line import without_secrets
from kvfill.text import read_text

if TYPE_CHECKING:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

MAX_CONFIG_BYTES = 1 << 20
# The front end's flags that change a prompt's tokens.
CHAT_FLAGS = (
    *("--chat-template", "--default-chat-template-kwargs", "--chat-template-content-format"),
    *("--exclude-tools-when-tool-choice-none", "--reasoning-effort-map"),
)
# The front end's flags that a server of ours takes, since they decide what it can stream.
SERVER_FLAGS = ("--api-server-count", "-asc")
# Each sets the connector, which must be kvfill's.
CONNECTOR_FLAGS = ("--kv-transfer-config", "--kv-offloading-size")


class ServeFlags(NamedTuple):
    model: str
    engine: Namespace
    chat: Namespace
    shown: list[str]  # all that is used, with a --config file's flags in its place and no secret
    left_out: list[str]
    server_words: list[str]  # for a server that kvfill starts, secrets included
    own_line: list[Option]  # all that the user gave for this configuration, and no secret


class KnownFlags:
    """The engine's, and a server's. Importing the server takes seconds, so that is put off."""

    def __init__(self, engine: FlexibleArgumentParser) -> None:
        self._engine = engine

    @cached_property
    def server(self) -> FlexibleArgumentParser:
        require(FRONT_END_FLAGS)
        from vllm.entrypoints.cli.serve import make_arg_parser

        return make_arg_parser(_new_parser())

    def action(self, flag: str) -> Action | None:
        """By any of a flag's names, with or without dashes, or by its first letters."""
        name = re.sub(r"^O\d?$", "optimization-level", flag.lstrip("-").replace("_", "-"))
        if name == "config":
            return None
        spellings = f"-{name}", f"--{name.lower()}"
        actions = flags_of(self._engine)
        if actions.keys().isdisjoint(spellings):
            actions = flags_of(self.server)
        exact = [actions[spelling] for spelling in spellings if spelling in actions]
        begun = {action for known, action in actions.items() if known.startswith(spellings[1])}
        return next(iter(exact or (begun if len(begun) == 1 else ())), None)


def parse_serve_flags(
    model: str | None,
    words: Sequence[str],
    is_served: bool = False,
    overrides: Sequence[Override] = (),
) -> ServeFlags:
    from vllm.engine.arg_utils import AsyncEngineArgs

    parser = AsyncEngineArgs.add_cli_args(_new_parser())
    known = KnownFlags(parser)
    # A file stands for its flags, so one that a configuration names is chosen first.
    files = [each for each in overrides if each.flag == "config"]
    options = _with_config_file(laid_over(split_options(words), files, known.action), parser)
    options = laid_over(options, [each for each in overrides if each not in files], known.action)
    models = [value_of(option) for option in options if option.name == "--model"]
    if not (model or models):
        raise KVFillError("no model is given: name it first, or as `model` in the --config file")
    model = model or models[-1]
    options = [option for option in options if option.name != "--model"]

    engine_flags = flags_of(parser)
    others = [option for option in options if option.name not in engine_flags]
    chat = Namespace(chat_template=None, default_chat_template_kwargs=None)
    front_end: list[Option] = []
    if others:
        server = known.server
        front_end = [option for option in others if option.name in flags_of(server)]
        chat = server.parse_args(words_of([o for o in front_end if o.name in CHAT_FLAGS]))
    engine = parser.parse_args(words_of([o for o in options if o not in front_end]))
    engine.model = model
    used = CHAT_FLAGS + (SERVER_FLAGS if is_served or engine.data_parallel_size > 1 else ())
    left_out = [option for option in front_end if option.name not in used]
    kept = [
        option
        for option in options
        if option not in left_out
        and not any(_stands_for(flag, option.name, "--kv-") for flag in CONNECTOR_FLAGS)
    ]
    return ServeFlags(
        model,
        engine,
        chat,
        shown=words_of(without_secrets(kept, known.action)),
        left_out=list(dict.fromkeys(option.name for option in left_out)),
        # A run is checked against the server's metrics.
        server_words=words_of([o for o in kept if o.name != "--disable-log-stats"]),
        own_line=without_secrets(options, known.action),
    )


def _stands_for(flag: str, name: str, shared_start: str) -> bool:
    """vLLM also takes a flag by its first letters."""
    return len(name) > len(shared_start) and flag.startswith(name)


def _with_config_file(options: list[Option], parser: FlexibleArgumentParser) -> list[Option]:
    """The file's flags come first, so that the command line's win."""
    paths = [value_of(option) for option in options if option.name == "--config"]
    if not paths:
        return options
    if len(paths) > 1:
        raise KVFillError("engine flags: --config is given twice")
    read_text(Path(paths[0]), MAX_CONFIG_BYTES)  # Refuses a file that is missing or too large.
    try:
        words = parser.load_config_file(paths[0])
    except AttributeError:
        raise KVFillError(f"{paths[0]} must hold flags and values, as `port: 8000`") from None
    except RecursionError:
        raise KVFillError(f"{paths[0]} is nested too deeply") from None
    except Exception as error:
        raise KVFillError(f"vLLM cannot read {paths[0]}: {error}") from error
    return [option for option in split_options(words) + options if option.name != "--config"]


def _new_parser() -> FlexibleArgumentParser:
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    def refuse(message: str) -> NoReturn:
        raise KVFillError(f"engine flags: {message}")

    parser = FlexibleArgumentParser()
    parser.error = refuse
    return parser
