"""Draw one or several saved results, or export them for other tools, without an engine."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kvfill.cli import arguments
from kvfill.errors import KVFillError
from kvfill.measure.commands import report_of
from kvfill.measure.config import MAX_CONFIGURATIONS
from kvfill.measure.results.load import load, load_comparable, load_sweep
from kvfill.measure.results.models import BenchResult
from kvfill.measure.results.saving import require_no_input, write_text
from kvfill.measure.sizing.ranking import rank_sizings
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sweep.exports import EXPORTS, Export
from kvfill.measure.sweep.ranking import rank


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "results",
        type=Path,
        nargs="+",
        metavar="RESULT",
        help="results of `bench` or of `size`, each named by its file, or one of `compare`",
    )
    parser.add_argument(
        "--max-tpot-ms",
        type=arguments.positive_number,
        metavar="X",
        help="judge all of them by this target (default: the strictest that one was measured with)",
    )
    parser.add_argument(
        "--html", type=arguments.output_file, metavar="FILE", help="write one page for all of them"
    )
    parser.add_argument(
        "--export",
        type=str.lower,
        choices=list(EXPORTS),
        help="write what `vllm bench sweep plot_pareto` or Dynamo's planner reads",
    )
    parser.add_argument("--out", type=Path, metavar="PATH", help="the folder to export to")


def run(args: Namespace) -> None:
    from kvfill.cli.console import print_lines
    from kvfill.cli.reporting import print_ranking, print_report

    if (args.export is None) != (args.out is None):
        raise KVFillError("--export and --out go together")
    paths = _by_name(args.results)
    if len(paths) > MAX_CONFIGURATIONS:
        raise KVFillError(f"a report takes at most {MAX_CONFIGURATIONS} results")
    loader = load_sweep if args.export else load if len(paths) == 1 else load_comparable
    results = {name: loader(path) for name, path in paths.items()}
    sizings = {name: r for name, r in results.items() if isinstance(r, SizeResult)}
    if 0 < len(sizings) < len(results):
        raise KVFillError("results of `size` and of `bench` cannot be ranked together")
    by_cost = rank_sizings(sizings, args.max_tpot_ms)
    sweeps = {name: load_sweep(r) for name, r in results.items() if isinstance(r, BenchResult)}
    export = EXPORTS[args.export](sweeps, args.out.expanduser()) if args.export else Export({}, [])
    for output in [args.html, *export.files]:
        require_no_input(output, args.results)

    for path, content in export.files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        write_text(path, json.dumps(content, indent=2) + "\n")
    print_lines(
        [*(f"* {each}" for each in export.warnings), *(f"Wrote {p}." for p in export.files)]
    )
    if not (args.html or args.export):
        for name, result in results.items():
            report = report_of(result)
            print_lines([f"{name}: {report.title}"])
            print_report(report)
    if sweeps and not args.export and (len(sweeps) > 1 or args.max_tpot_ms):
        print_ranking(rank(sweeps, args.max_tpot_ms))
    if len(sizings) > 1:
        print_ranking(by_cost)
    if args.html:
        from kvfill.measure.results import page

        if sweeps:
            write_text(args.html, page.sweeps_page(sweeps, args.max_tpot_ms))
        elif sizings:
            write_text(args.html, page.sizings_page(sizings))
        else:
            write_text(args.html, page.to_html(*results.values()))


def _by_name(paths: list[Path]) -> dict[str, Path]:
    """Each by its file's stem, or by as much more as tells them apart."""
    paths = list(dict.fromkeys(paths))
    for name_of in (lambda p: p.stem, lambda p: p.name, lambda p: f"{p.parent.name}/{p.stem}"):
        if len(named := {name_of(path): path for path in paths}) == len(paths):
            return named
    return {str(path): path for path in paths}
