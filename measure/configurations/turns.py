"""Starts each configuration in turn, so that a machine's drift falls on all of them alike."""

import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from kvfill.errors import KVFillError
from kvfill.measure.config import BenchConfig, SizeConfig
from kvfill.measure.configurations.fingerprint import fingerprint
from kvfill.measure.configurations.folder import Folder
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.load import load
from kvfill.measure.results.models import BenchResult
from kvfill.measure.sizing.result import SizeResult
from kvfill.text import one_line

ConfigType = TypeVar("ConfigType", BenchConfig, SizeConfig)
ResultType = TypeVar("ResultType", BenchResult, SizeResult)


class Job(NamedTuple, Generic[ConfigType, ResultType]):
    """What `bench` and `size` each bring."""

    config_type: type[ConfigType]
    result_type: type[ResultType]
    measure: Callable[[ConfigType, OnProgress], ResultType]  # in a process of its own
    over_starts: Callable[[Sequence[ResultType]], ResultType]


class Turns(Generic[ConfigType, ResultType]):
    def __init__(
        self,
        job: Job[ConfigType, ResultType],
        configs: Mapping[str, ConfigType],
        starts: int,
        out: Path,
    ) -> None:
        for config in configs.values():
            _check(config, starts)
        self._job: Job[ConfigType, ResultType] = job
        self._configs: Mapping[str, ConfigType] = configs
        self._starts = starts
        self.folder = Folder(out, configs)
        self._fingerprints = {n: fingerprint(each, self.folder.path) for n, each in configs.items()}
        self._finished: dict[str, dict[int, ResultType]] = {
            name: dict(self._saved(name)) for name in configs
        }
        self._cut_short: dict[str, ResultType] = {}
        self._seconds: list[float] = []
        self.failures: dict[str, str] = {}  # the cause of each

    def result(self, name: str) -> ResultType | None:
        """Over its finished starts, or without one, as far as its first start got."""
        starts = [result for _, result in sorted(self._finished[name].items())]
        if not starts:
            return self._cut_short.get(name)
        result = self._job.over_starts(starts) if len(starts) > 1 else starts[0]
        return result.model_copy(update={"complete": len(starts) == self._starts})

    def results(self) -> dict[str, ResultType]:
        """Those to rank."""
        names = [name for name in self._configs if name not in self.failures]
        return {name: result for name in names if (result := self.result(name))}

    def run(self, on_progress: OnProgress, on_change: Callable[[], object]) -> None:
        """`on_change` is called whenever the folder has changed, and no engine is running."""
        total = len(self._configs) * self._starts
        if kept := total - len(self._waiting()):
            where = self.folder.path
            on_progress(Progress(f"Keeping {kept} of {total} from {where}, as nothing changed."))
        self._keep(self._configs, on_change)
        while waiting := self._waiting():
            name, number = waiting[0]
            which = f", start {number} of {self._starts}" if self._starts > 1 else ""
            count, left = f"[{total - len(waiting) + 1}/{total}]", self._time_left(len(waiting))
            on_progress(Progress(f"{count} Measuring {name}{which}{left}"))
            try:
                self._measure(name, number, on_progress)
            except (KVFillError, OSError) as error:
                self.failures[name] = one_line(error)
                if len(self._configs) > 1:
                    on_progress(Progress(f"{name} failed: {self.failures[name]}"))
            finally:
                self._keep([name], on_change)

    def _waiting(self) -> list[tuple[str, int]]:
        return [
            (name, number)
            for number in range(1, self._starts + 1)
            for name in self._configs
            if number not in self._finished[name] and name not in self.failures
        ]

    def _measure(self, name: str, number: int, on_progress: OnProgress) -> None:
        def note_and_pass_on(progress: Progress) -> None:
            if isinstance(progress.result, self._job.result_type):
                self._cut_short[name] = progress.result
            on_progress(progress)

        config = self._configs[name]
        unsaved = dict.fromkeys({"csv_path", "html_path"} & config.model_fields_set)
        config = config.model_copy(update={**unsaved, "json_path": self._path(name, number)})
        began = time.monotonic()
        self._finished[name][number] = self._job.measure(config, note_and_pass_on)
        self._seconds.append(time.monotonic() - began)

    def _saved(self, name: str) -> Iterator[tuple[int, ResultType]]:
        if self._configs[name].url:  # Nothing tells whether a server is still the same.
            return
        for number in range(1, self._starts + 1):
            with suppress(KVFillError):
                result = load(self._path(name, number))
                if isinstance(result, self._job.result_type) and result.complete:
                    yield number, result

    def _path(self, name: str, number: int) -> Path:
        return self.folder.start(name, self._fingerprints[name], number)

    def _keep(self, names: Iterable[str], on_change: Callable[[], object]) -> None:
        for name in names:
            self.folder.keep(name, self.result(name), self.failures.get(name))
        on_change()

    def _time_left(self, waiting: int) -> str:
        if not self._seconds:
            return ""
        minutes = round(statistics.fmean(self._seconds) * waiting / 60)
        return f" (about {minutes} min left)" if minutes else " (under a minute left)"


def _check(config: BenchConfig | SizeConfig, starts: int) -> None:
    if config.url and starts > 1:
        raise KVFillError("kvfill cannot start the server at a --url again, so leave out --starts")
    if config.prompts is not None and Path(config.prompts).expanduser().is_fifo():
        raise KVFillError("each start reads --prompts anew, so it must be a file and not a pipe")
