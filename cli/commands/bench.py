"""Measure decode speed over a grid of context lengths and batch sizes."""

import itertools
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill.cli import arguments
from kvfill.errors import KVFillError

FIT_TO_CACHE = -1  # vLLM's value for "the longest that the cache can hold"


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_engine_arguments(parser)
    parser.add_argument(
        "--context",
        type=arguments.list_of(arguments.at_least(2)),
        default=[1024],
        metavar="LIST",
        help="prompt lengths, such as 512,2k,128k; k is 1024 (default: 1k)",
    )
    parser.add_argument(
        "--batch",
        type=arguments.list_of(arguments.at_least(1)),
        default=[1],
        metavar="LIST",
        help="requests that decode together, such as 1,4,64 (default: 1)",
    )
    parser.add_argument(
        "--strategy",
        type=arguments.strategy_choice,
        default="random",
        metavar="NAME|JSON",
        help="what to fill with, or `prefill` for a real prefill (default: random)",
    )
    parser.add_argument(
        "--max-tpot-ms",
        type=arguments.positive_number,
        metavar="X",
        help="also find the largest batch that stays under X at each context",
    )
    arguments.add_timing_arguments(parser, least_repeats=1, repeats=3)
    parser.add_argument(
        "--csv", type=arguments.output_file, metavar="FILE", help="write the points"
    )


def run(args: Namespace) -> None:
    from kvfill.cli.console import engine_screen
    from kvfill.core.config import build_strategy, describe_strategy
    from kvfill.core.recording.reader import Recording
    from kvfill.measure.backends.engine_args import EngineFlags
    from kvfill.measure.backends.provenance import provenance
    from kvfill.plugins.discovery import PREFILL

    real_prefill = args.strategy == PREFILL
    strategy = {"name": PREFILL}
    if not real_prefill:
        strategy = describe_strategy(build_strategy(args.strategy), args.strategy)
    replays = strategy["name"] == "replay"
    recording = Recording(Path(strategy["path"]).expanduser()) if replays else None

    sweep = None
    try:
        with engine_screen(args.verbose) as screen:
            flags = EngineFlags(args.model, args.engine_flags)
            if flags.args.enable_prefix_caching is None:
                flags.args.enable_prefix_caching = False
            if flags.args.max_model_len is None:
                flags.args.max_model_len = FIT_TO_CACHE

            from kvfill.measure.backends.in_process import running_engine
            from kvfill.measure.reports.sweep import publish
            from kvfill.measure.sweep import Results, Sweep

            grid = list(itertools.product(args.context, args.batch))
            searches = args.context if args.max_tpot_ms else []
            with (
                running_engine(flags, args.strategy, screen) as engine,
                screen.progress("Warming up", len(grid) + len(searches)) as bar,
            ):
                origin = provenance(args.model, args.engine_flags, engine.config)
                origin |= {"strategy": strategy, "output_len": args.output_len}
                origin |= {"repeats": args.repeats}
                sweep = Sweep(
                    engine,
                    Results(),
                    args.output_len,
                    args.repeats,
                    recording,
                    real_prefill,
                    bar.show,
                )
                sweep.warm_up()
                for context, batch in grid:
                    sweep.measure(context, batch)
                    bar.advance()
                for context in searches:
                    sweep.find_max_batch(context, args.max_tpot_ms)
                    bar.advance()
                bar.show("Measured")
    finally:
        # After Ctrl-C or an engine failure too, so that the finished points are kept.
        if sweep and (sweep.results.points or sweep.results.skipped):
            publish(sweep.results, origin, args)
    if not sweep.results.points:
        raise KVFillError("no point could be measured")
