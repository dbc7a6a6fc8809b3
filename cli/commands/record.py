"""Run real prefills and save their KV for the replay strategy."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill.cli import arguments
from kvfill.measure.prompts.files import read_prompt_file
from kvfill.text import counted


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_engine_arguments(parser)
    arguments.add_prompt_arguments(parser, count=None)
    parser.add_argument(
        "--out", type=Path, required=True, metavar="DIR", help="a new folder, or one to add to"
    )


def run(args: Namespace) -> None:
    file = read_prompt_file(args.prompts)

    from kvfill.cli.console import engine_screen, print_lines
    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure.backends.engine_args import EngineFlags
    from kvfill.measure.prompts.tokenize import require_count, tokenize
    from kvfill.plugins.discovery import PREFILL

    with engine_screen(args.verbose) as screen:
        flags = EngineFlags(args.model, args.engine_flags)
        flags.args.enable_prefix_caching = False  # A cached block would never be computed.
        prompts = tokenize(file, flags, args.context, args.count, 0, screen.say)
        require_count(prompts, args.count, file)

        from kvfill.measure.backends.in_process import running_engine
        from kvfill.measure.recording import record_prompts

        with (
            RecordingFolder(args.out.expanduser()) as folder,
            running_engine(flags, PREFILL, screen) as engine,
        ):
            recorded = record_prompts(engine, folder, prompts, screen)
    print_lines([f"Recorded {counted(recorded, 'prompt')}; {args.out} now holds {len(folder)}."])
