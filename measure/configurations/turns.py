"""Starts each configuration in turn, so that a machine's drift falls on all of them alike."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

from kvfill.errors import KVFillError
from kvfill.measure.commands import comparing, files_of, load_upgraded, page_of, ranking_of
from kvfill.measure.config import DeploymentConfig
from kvfill.measure.configurations.fingerprint import fingerprint
from kvfill.measure.configurations.folder import Folder, is_complete
from kvfill.measure.progress import OnProgress, Progress, saving
from kvfill.measure.results.models import Measured
from kvfill.measure.results.ranking import Ranking
from kvfill.measure.results.saving import ResultFiles, to_json, writable, write_text
from kvfill.text import one_line

ResultType = TypeVar("ResultType", bound=Measured)
Measure: TypeAlias = Callable[[Any, OnProgress], ResultType]  # one start of a config
LONE_NAME = "result"


def in_starts(
    measure: Measure[ResultType], config: DeploymentConfig, on_progress: OnProgress
) -> ResultType:
    """One configuration, over as many starts as it asks for."""
    with files_of(config) as files, ExitStack() as stack:
        on_progress = saving(files, on_progress)
        if config.starts == 1 and config.out is None:
            return measure(config, on_progress)
        out = config.out or stack.enter_context(tempfile.TemporaryDirectory("-kvfill"))
        folder = stack.enter_context(Folder(Path(out), [LONE_NAME]))
        turns = Turns(measure, {LONE_NAME: config}, folder, [folder.page] if config.out else [])
        turns.run(on_progress)
        if turns.errors:
            raise turns.errors[LONE_NAME]
        return cast(ResultType, turns.result(LONE_NAME))


def in_turns(
    measure: Measure[Measured],
    config: DeploymentConfig,
    named: Mapping[str, DeploymentConfig],
    on_progress: OnProgress,
) -> Ranking:
    """The `named` configurations, which were made of `config`."""
    pages = [writable(config.html_path)] if config.html_path else []
    with Folder(Path(config.out or ""), named) as folder:
        turns = Turns(measure, named, folder, [folder.page, *pages])
        turns.run(on_progress)
        ranking = turns.ranking()
    if ranking is None:
        raise KVFillError(f"no configuration could be measured; {folder.path} has the causes")
    return ranking


class Turns:
    def __init__(
        self,
        measure: Measure[Measured],
        configs: Mapping[str, DeploymentConfig],
        folder: Folder,
        pages: Sequence[Path],
    ) -> None:
        for config in configs.values():
            _check(config)
        self._measure, self._configs, self._folder, self._pages = measure, configs, folder, pages
        self._starts = next(iter(configs.values())).starts
        self._fingerprints = {
            name: fingerprint(each, folder.path) for name, each in configs.items()
        }
        self._finished = {name: dict(self._saved(name)) for name in configs}
        self._cut_short: dict[str, Measured] = {}
        self._seconds: list[float] = []
        self.errors: dict[str, KVFillError | OSError] = {}

    def result(self, name: str) -> Measured | None:
        """Over its finished starts, or without one, as far as its first start got."""
        starts = [result for _, result in sorted(self._finished[name].items())]
        if not starts:
            return self._cut_short.get(name)
        result: Measured = comparing(*starts).over_starts(starts) if len(starts) > 1 else starts[0]
        return result.model_copy(update={"complete": len(starts) == self._starts})

    def ranking(self) -> Ranking | None:
        found = {name: self.result(name) for name in self._configs if name not in self.errors}
        results = {name: result for name, result in found.items() if result}
        failures = {name: one_line(error) for name, error in self.errors.items()}
        return replace(ranking_of(results), failures=failures) if results else None

    def run(self, on_progress: OnProgress) -> None:
        total = len(self._configs) * self._starts
        kept = total - len(self._waiting())
        if kept:
            self._keep(self._configs, on_progress)
            where = self._folder.path
            on_progress(Progress(f"Keeping {kept} of {total} from {where}, as nothing changed."))
        while waiting := self._waiting():
            name, number = waiting[0]
            which = f", start {number} of {self._starts}" if self._starts > 1 else ""
            count, left = f"[{total - len(waiting) + 1}/{total}]", self._time_left(len(waiting))
            on_progress(Progress(f"{count} Measuring {name}{which}{left}"))
            try:
                self._start(name, number, on_progress)
            except (KVFillError, OSError) as error:
                self.errors[name] = error
                if len(self._configs) > 1:
                    on_progress(Progress(f"{name} failed: {one_line(error)}"))
            finally:
                self._keep([name], on_progress)

    def _waiting(self) -> list[tuple[str, int]]:
        return [
            (name, number)
            for number in range(1, self._starts + 1)
            for name in self._configs
            if number not in self._finished[name] and name not in self.errors
        ]

    def _start(self, name: str, number: int, on_progress: OnProgress) -> None:
        def note_and_pass_on(progress: Progress) -> None:
            if progress.result:  # It is of one start, and the caller's is of all.
                self._cut_short[name] = progress.result
                progress = replace(progress, result=self.result(name))
            on_progress(progress)

        began = time.monotonic()
        with ResultFiles([(self._path(name, number), to_json)]) as files:
            listen = saving(files, note_and_pass_on)
            self._finished[name][number] = self._measure(self._configs[name], listen)
        self._seconds.append(time.monotonic() - began)

    def _saved(self, name: str) -> Iterator[tuple[int, Measured]]:
        if self._configs[name].url:  # Nothing tells whether a server is still the same.
            return
        for number in range(1, self._starts + 1):
            if is_complete(self._path(name, number)):
                yield number, load_upgraded(self._path(name, number))

    def _path(self, name: str, number: int) -> Path:
        return self._folder.start(name, self._fingerprints[name], number)

    def _keep(self, names: Iterable[str], on_progress: OnProgress) -> None:
        """No engine is running."""
        causes = {name: one_line(error) for name, error in self.errors.items()}
        kept = [self._folder.keep(name, self.result(name), causes.get(name)) for name in names]
        ranking = self.ranking()
        if ranking and (any(kept) or any(self._finished.values())):
            page = page_of(ranking) if self._pages else ""
            for path in self._pages:
                write_text(path, page)
        lone = self.result(LONE_NAME) if list(self._configs) == [LONE_NAME] else None
        if ranking or lone:
            on_progress(Progress("Saved", 1, 1, result=lone, ranking=ranking))

    def _time_left(self, waiting: int) -> str:
        if not self._seconds:
            return ""
        minutes = round(statistics.fmean(self._seconds) * waiting / 60)
        return f" (about {minutes} min left)" if minutes else " (under a minute left)"


def _check(config: DeploymentConfig) -> None:
    if config.url and config.starts > 1:
        raise KVFillError("kvfill cannot start the server at a --url again, so leave out --starts")
    prompts = getattr(config, "prompts", None)
    if prompts is not None and Path(prompts).expanduser().is_fifo():
        raise KVFillError("each start reads --prompts anew, so it must be a file and not a pipe")
