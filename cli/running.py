"""Runs `bench` or `size`: once, or in turns for several configurations and starts."""

import tempfile
from argparse import Namespace
from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path

from kvfill.cli import arguments
from kvfill.cli.configuration_arguments import LONE_NAME, arguments_by_name, takes_turns
from kvfill.cli.console import Screen, print_lines
from kvfill.cli.deployment_arguments import require_model_or_url
from kvfill.cli.reporting import print_ranking, print_report, run_and_report
from kvfill.errors import KVFillError
from kvfill.measure.commands import report_of
from kvfill.measure.configurations.turns import ConfigType, Job, ResultType, Turns
from kvfill.measure.progress import Progress, ignore
from kvfill.measure.results.models import BenchResult
from kvfill.measure.results.saving import ResultFiles, write_text
from kvfill.measure.sizing.ranking import rank_sizings
from kvfill.measure.sizing.result import SizeResult
from kvfill.measure.sweep.ranking import Ranking, rank, warnings_of


def run_job(job: Job[ConfigType, ResultType], args: Namespace) -> list[ResultType]:
    has_several = bool(args.vary or args.configs is not None)
    if not has_several:
        require_model_or_url(args)
    if not takes_turns(args):
        return [run_and_report(job.measure, arguments.config_from(args, job.config_type))]
    configs = {}
    for name, changed in arguments_by_name(args).items():
        try:
            configs[name] = arguments.config_from(changed, job.config_type)
        except KVFillError as error:
            raise KVFillError(f"{name}: {error}" if has_several else error) from None
    with nullcontext(args.out) if args.out else tempfile.TemporaryDirectory("-kvfill") as out:
        turns = Turns(job, configs, args.starts or 1, Path(out))
        if has_several:
            _run_several(turns, args.html_path)
        else:
            _run_one(turns, configs[LONE_NAME])
    return list(turns.results().values())


def _run_one(turns: Turns[ConfigType, ResultType], config: ConfigType) -> None:
    screen = Screen()
    try:
        with ResultFiles(config) as files, screen:
            save = files.saving(ignore)
            turns.run(screen.show, lambda: save(Progress("", result=turns.result(LONE_NAME))))
    finally:
        if result := turns.result(LONE_NAME):
            print_report(report_of(result), screen.warnings)
    if turns.failures:
        raise KVFillError(turns.failures[LONE_NAME])
    _write_page(turns, [turns.folder.page])


def _run_several(turns: Turns[ConfigType, ResultType], html_path: Path | None) -> None:
    pages = [turns.folder.page, *filter(None, [html_path])]
    try:
        with Screen() as screen:
            turns.run(screen.show, lambda: _write_page(turns, pages))
    finally:
        if results := turns.results():
            print_lines([f"* {warning}" for warning in warnings_of(results)])
            print_lines([*_left_out(turns.failures), f"The report is {turns.folder.page}."])
            print_ranking(_ranking_of(results))
    if not results:
        raise KVFillError(f"no configuration could be measured; {turns.folder.path} has the causes")


def _write_page(turns: Turns[ConfigType, ResultType], paths: list[Path]) -> None:
    from kvfill.measure.results.page import (
        sizings_page,
        sweeps_page,
    )  # matplotlib is slow to import.

    turns.folder.page.unlink(missing_ok=True)  # It may be of other flags.
    if results := turns.results():
        notes, sizings = _left_out(turns.failures), _of_type(SizeResult, results)
        sweeps = _of_type(BenchResult, results)
        page = sizings_page(sizings, notes) if sizings else sweeps_page(sweeps, notes=notes)
        for path in paths:
            write_text(path, page)


def _ranking_of(results: Mapping[str, object]) -> Ranking:
    sizings = _of_type(SizeResult, results)
    return rank_sizings(sizings) if sizings else rank(_of_type(BenchResult, results))


def _of_type(kind: type[ResultType], results: Mapping[str, object]) -> dict[str, ResultType]:
    return {name: result for name, result in results.items() if isinstance(result, kind)}


def _left_out(failures: Mapping[str, str]) -> list[str]:
    return [f"{name} is left out, because it failed: {cause}" for name, cause in failures.items()]
