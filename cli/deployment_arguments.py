"""The arguments that say what is measured: how its cache is filled, or where it runs."""

import re
from argparse import ArgumentParser, Namespace

from kvfill.cli import arguments
from kvfill.measure.config import PATIENT_STALL_SECONDS, STALL_SECONDS

OUR_KEY_FLAG = "--url-api-key"


def with_key_claimed(words: list[str]) -> list[str]:
    """Without --url, --api-key is part of a server's command line, and may list several keys."""
    if not any(word.partition("=")[0] == "--url" for word in words):
        return words
    return [re.sub(r"^--api[-_]key(?==|$)", OUR_KEY_FLAG, word) for word in words]


def add_deployment_arguments(parser: ArgumentParser) -> None:
    arguments.add_engine_arguments(parser, needs_model=False)
    parser.set_defaults(refuse=parser.error)
    parser.add_argument(
        "--strategy",
        type=arguments.strategy_choice,
        metavar="NAME|JSON",
        help="what to fill with: `real` for stitched passages, `prefill` for a real prefill, or "
        "any strategy (default: auto, which is `real` where the values matter, or else `random`)",
    )
    sampling = parser.add_argument_group("sampling")
    for flag, kind, metavar, meaning in (
        ("--temperature", float, "T", "0 is greedy"),
        ("--top-p", float, "P", "1 turns it off"),
        ("--top-k", int, "K", "0 turns it off"),
    ):
        default = "(default: what `vllm serve` gives a request that names none)"
        sampling.add_argument(flag, type=kind, metavar=metavar, help=f"{meaning} {default}")
    _add_server_arguments(parser)


def require_model_or_url(args: Namespace) -> None:
    if args.url is None and args.model is None:
        args.refuse("the following arguments are required: MODEL, or --url")


def _add_server_arguments(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("a running `vllm serve`")
    group.add_argument(
        "--url",
        action="append",
        help="measure the server at this address, and MODEL is then optional; repeat it for each "
        "front end of one deployment",
    )
    group.add_argument(
        OUR_KEY_FLAG,
        dest="api_key",
        metavar="KEY",
        help="its key; beside --url, --api-key KEY says the same (default: $VLLM_API_KEY)",
    )
    group.add_argument(
        "--recording", metavar="DIR", help="build the prompts from the recording that it replays"
    )
    group.add_argument(
        "--devices",
        type=arguments.at_least(1),
        metavar="N",
        help="the GPUs behind the URL (default: as the server says)",
    )
    group.add_argument(
        "--stall-timeout",
        type=arguments.positive_number,
        metavar="SECONDS",
        help=f"give up after this long with no token (default: {STALL_SECONDS:g}, or "
        f"{PATIENT_STALL_SECONDS:g} for a real prefill)",
    )
