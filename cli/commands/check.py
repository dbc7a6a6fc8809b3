"""Validate a connector config or a file of prompts, or list what works with this vLLM."""

import json
import os
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import Any

from kvfill import CONNECTOR_NAMES
from kvfill.cli.commands.check_prompts import check_prompts
from kvfill.cli.flags import add_flags
from kvfill.core.vllm.requirement import NEWEST, TESTED, installed_version, untested_notice
from kvfill.errors import KVFillError
from kvfill.measure.for_cli import FEATURES, FILE_KINDS, PromptOptions, is_ours, read_config
from kvfill.text import counted, one_line, parse_json

EXTRA = "kv_connector_extra_config"
MODULE = "kv_connector_module_path"
# The fields of vLLM's KVTransferConfig, listed here because importing vLLM takes many seconds.
TRANSFER_KEYS = [
    *("kv_connector", "kv_role", EXTRA, MODULE, "engine_id", "kv_buffer_device", "kv_port"),
    *("enable_permute_local_kv", "kv_load_failure_policy", "enable_kv_checksum"),
]
ROLES = ("kv_both", "kv_consumer", "kv_producer")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config",
        nargs="?",
        metavar="JSON|FILE",
        help="a whole --kv-transfer-config, or only its extra config, as JSON or YAML",
    )
    parser.add_argument("--prompts", type=Path, metavar="FILE", help=FILE_KINDS)
    add_flags(parser, PromptOptions)
    parser.add_argument("--json", action="store_true", help="print JSON")
    parser.set_defaults(refuse=parser.error)


def run(args: Namespace) -> None:
    if args.prompts and args.config is not None:
        args.refuse("give a config or --prompts, and not both")
    if args.prompts:
        check_prompts(args)
    elif args.config is None:
        _check_vllm(args.json)
    else:
        config = json.dumps(_transfer_config(args.config), default=str)
        print(config if args.json else f"--kv-transfer-config {shlex.quote(config)}")


def _check_vllm(as_json: bool) -> None:
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")  # Importing it would log into the list.
    if (version := installed_version()) is None:
        raise KVFillError(
            f"vLLM is not installed, so only what starts no engine works, such as --url; {TESTED}"
        )
    lacking = {feature.what: list(dict.fromkeys(feature.lacks())) for feature in FEATURES}
    if as_json:
        listed = [{"feature": what, "lacks": names} for what, names in lacking.items()]
        print(json.dumps({"vllm": version, "newest_tested": NEWEST, "features": listed}))
    else:
        print(untested_notice() or f"This is vLLM {version}, and {TESTED}.")
        for what, names in lacking.items():
            cause = f": vLLM lacks {', '.join(names)}" if names else ""
            print(f"{'BROKEN' if names else 'works':<7}{one_line(what + cause)}")
    if broken := sum(map(bool, lacking.values())):
        raise KVFillError(f"{counted(broken, 'feature')} cannot work with vLLM {version}")


def _transfer_config(given: str) -> dict[str, Any]:
    config = _object(read_config(given), "the config")
    engine_args = {key.replace("-", "_"): value for key, value in config.items()}
    for key in ("kv-transfer-config", "kv_transfer_config"):  # as in `vllm serve --config`
        if isinstance(inner := config.get(key, config), str):
            inner = parse_json(inner, key)
        config = _object(inner, key)
    if not config.keys() & set(TRANSFER_KEYS):
        config = {"kv_connector": "KVFillConnector", "kv_role": "kv_both", EXTRA: config}
    if not _check_connector(config, engine_args):
        raise KVFillError(
            f"'kv_connector' must be \"KVFillConnector\", not {config.get('kv_connector')!r}; to "
            f'use kvfill under the name of a built-in connector, add "{MODULE}": "kvfill"'
        )
    return config


def _check_connector(config: dict[str, Any], engine_args: dict[str, Any]) -> bool:
    """Whether kvfill is, or is among, the connectors that this config names."""
    from kvfill.core.config import parse_config
    from kvfill.core.recording.preflight import preflight
    from kvfill.core.starter.strategy import Real
    from kvfill.plugins import ReplayStrategy
    from kvfill.plugins.options import unknown_key

    for key in config:
        if key not in TRANSFER_KEYS and key not in _keys_of_the_installed_vllm():
            raise KVFillError(f"--kv-transfer-config: {unknown_key(key, TRANSFER_KEYS)}")
    if config.get("kv_role") not in ROLES:
        raise KVFillError(
            f"'kv_role' must be one of {', '.join(ROLES)}, not {config.get('kv_role')!r}"
        )
    name, module, extra = config.get("kv_connector"), config.get(MODULE), config.get(EXTRA, {})
    if name == "MultiConnector":
        children = _object(extra, EXTRA).get("connectors")
        if not isinstance(children, list):
            raise KVFillError("MultiConnector needs a list of 'connectors'")
        return (
            sum(_check_connector(_object(child, "a connector"), engine_args) for child in children)
            > 0
        )
    if name == "KVFillConnector" and not is_ours(config):
        raise KVFillError(f'{MODULE!r} must be "kvfill", or be left out, not {module!r}')
    if name in CONNECTOR_NAMES and is_ours(config):
        strategy = parse_config(extra).strategy
        if isinstance(strategy, ReplayStrategy) and not isinstance(strategy, Real):
            preflight(strategy.reader, engine_args)
        return True
    return False


def _keys_of_the_installed_vllm() -> list[str]:
    if installed_version() is None:
        return []
    return [each.name for each in fields(import_module("vllm.config").KVTransferConfig)]


def _object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise KVFillError(f"{what} must be an object of keys and values")
    return value
