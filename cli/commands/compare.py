"""Show how far each strategy is from a real prefill, on your model and your prompts."""

import tempfile
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from kvfill.cli import arguments
from kvfill.errors import KVFillError
from kvfill.measure.prompts.files import read_prompt_file
from kvfill.text import counted

DEFAULT_COUNT = 8
REPLAY = "replay"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_engine_arguments(parser)
    arguments.add_prompt_arguments(parser, DEFAULT_COUNT)
    parser.add_argument(
        "--recording", type=Path, metavar="DIR", help="for replay (default: record one first)"
    )
    parser.add_argument(
        "--strategy",
        type=arguments.strategy_choice,
        action="append",
        metavar="NAME|JSON",
        help="compare only this one; repeat it for more (default: every installed one)",
    )
    parser.add_argument(
        "--tolerance",
        type=arguments.positive_number,
        default=5.0,
        metavar="PERCENT",
        help="how far from real prefill a recommended strategy may be (default: 5)",
    )
    arguments.add_timing_arguments(parser, least_repeats=2, repeats=5)


def run(args: Namespace) -> None:
    file = read_prompt_file(args.prompts)

    from kvfill.cli.console import engine_screen
    from kvfill.core.config import build_strategy, describe_strategy
    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure.backends.engine_args import EngineFlags
    from kvfill.measure.backends.provenance import provenance
    from kvfill.measure.prompts.tokenize import require_count, tokenize
    from kvfill.measure.reports.comparison import publish
    from kvfill.plugins.discovery import PREFILL

    with engine_screen(args.verbose) as screen, ExitStack() as cleanup:
        choices = _choices(args, screen.say)
        flags = EngineFlags(args.model, args.engine_flags)
        flags.args.enable_prefix_caching = False
        count = args.count or DEFAULT_COUNT
        prompts = tokenize(file, flags, args.context, count, args.output_len, screen.say)
        require_count(prompts, args.count, file)
        screen.say(f"Comparing on {counted(len(prompts), 'prompt')}, as one batch.")

        from kvfill.measure.backends.in_process import running_engine
        from kvfill.measure.comparison import compare, require_room
        from kvfill.measure.recording import record_prompts

        engine = cleanup.enter_context(running_engine(flags, PREFILL, screen))
        require_room(engine, prompts, args.output_len)
        if choices.get(REPLAY) == REPLAY:
            path = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvfill-"))
            with RecordingFolder(Path(path)) as folder:
                record_prompts(engine, folder, prompts, screen)
            choices[REPLAY] = {"name": REPLAY, "path": path}
        for choice in choices.values():
            engine.use(choice)  # One that does not suit the engine fails before the long part.
        outcomes = compare(engine, choices, prompts, args.output_len, args.repeats, screen)
        is_moe = engine.config.model_config.is_moe
        origin = provenance(args.model, args.engine_flags, engine.config) | {
            "strategies": [describe_strategy(build_strategy(c), c) for c in choices.values()],
            "prompts": str(args.prompts),
            "prompt_tokens": [len(prompt) for prompt in prompts],
            "output_len": args.output_len,
            "repeats": args.repeats,
        }
    publish(outcomes, is_moe, origin, args)


def _choices(args: Namespace, say: Callable[[str], None]) -> dict[str, object]:
    """Checked strategies by the name of their run. A bare `replay` is still to be recorded."""
    from kvfill.core.config import build_strategy
    from kvfill.plugins.discovery import discover

    for problem in [] if args.strategy else discover().problems:
        say(f"Left out: {problem}")
    choices: dict[str, object] = {}
    for choice in args.strategy or discover().usable:
        if choice == REPLAY:
            if not args.recording:
                choices[REPLAY] = REPLAY
                continue
            choice = {"name": REPLAY, "path": str(args.recording)}
        try:
            name = build_strategy(choice).name
        except KVFillError as error:
            if args.strategy or isinstance(choice, dict):
                raise
            say(f"Left out: {error}. Give its options with --strategy.")
            continue
        choices[f"{name} #{len(choices) + 1}" if name in choices else name] = choice
    return choices
