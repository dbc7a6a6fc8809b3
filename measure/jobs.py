"""Each measurement from its config to its result, on an engine in this process.

An engine changes its process for good, so only a process that is there for one job runs these.
They check what is quick to check first, and import torch and vLLM only after that.
"""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from kvfill.log import WarningCollector
from kvfill.measure.backends.engine_args import EngineFlags
from kvfill.measure.config import (
    DEFAULT_COMPARE_COUNT,
    BenchConfig,
    CompareConfig,
    EngineConfig,
    RecordConfig,
)
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.prompts.files import read_prompt_file
from kvfill.measure.prompts.tokenize import require_count, tokenize
from kvfill.measure.results import (
    BenchProvenance,
    BenchResult,
    CompareProvenance,
    CompareResult,
    RecordResult,
)
from kvfill.text import counted

FIT_TO_CACHE = -1  # vLLM's value for "the longest that the cache can hold"


def run_bench(config: BenchConfig, on_progress: OnProgress) -> BenchResult:
    from kvfill.measure.choices import check_choice

    warnings = WarningCollector()
    chosen = check_choice(config.strategy)
    flags = _engine_flags(config, on_progress)
    if flags.args.enable_prefix_caching is None:
        flags.args.enable_prefix_caching = False
    if flags.args.max_model_len is None:
        flags.args.max_model_len = FIT_TO_CACHE

    from kvfill.measure.backends.in_process import running_engine
    from kvfill.measure.backends.provenance import provenance_of
    from kvfill.measure.sweep import Sweep
    from kvfill.measure.workload import Workload

    with running_engine(flags, config.strategy, warnings, on_progress) as engine:
        provenance = BenchProvenance(
            **provenance_of(engine, flags).model_dump(),
            strategy=chosen.description,
            output_len=config.output_len,
            repeats=config.repeats,
            precision=config.precision,
            max_tpot_ms=config.max_tpot_ms,
        )
        workload = Workload(engine.info, config.output_len, chosen.may_prefill, chosen.recording)
        return Sweep(engine, workload, config, provenance, on_progress).run()


def run_compare(config: CompareConfig, on_progress: OnProgress) -> CompareResult:
    file = read_prompt_file(Path(config.prompts))

    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure.choices import check_choice, choices_to_compare, replay_of
    from kvfill.plugins.discovery import PREFILL

    def say(message: str) -> None:
        on_progress(Progress(message))

    warnings = WarningCollector()
    wanted = choices_to_compare(config, say)
    flags = _engine_flags(config, on_progress)
    flags.args.enable_prefix_caching = False
    count = config.count or DEFAULT_COMPARE_COUNT
    prompts = tokenize(file, flags, config.context, count, config.output_len, say)
    require_count(prompts, config.count, file)
    say(f"Comparing on {counted(len(prompts), 'prompt')}, as one batch.")

    from kvfill.measure.backends.in_process import running_engine
    from kvfill.measure.backends.provenance import provenance_of
    from kvfill.measure.backends.recording import record_prompts
    from kvfill.measure.comparison import Comparison, require_room

    with running_engine(flags, PREFILL, warnings, on_progress) as engine, ExitStack() as cleanup:
        require_room(engine, prompts, config.output_len)
        scratch = ""
        if None in wanted.values():
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvfill-"))
            with RecordingFolder(Path(scratch)) as folder:
                record_prompts(engine, folder, prompts, on_progress)
        choices = {name: choice or replay_of(scratch) for name, choice in wanted.items()}
        for choice in choices.values():
            engine.set_strategy(choice)  # One that does not suit fails before the long part.
        engine.warnings()  # Shows theirs before it, too.
        provenance = CompareProvenance(
            **provenance_of(engine, flags).model_dump(),
            strategies=[check_choice(choice).description for choice in choices.values()],
            prompts=str(config.prompts),
            prompt_tokens=[len(prompt) for prompt in prompts],
            output_len=config.output_len,
            repeats=config.repeats,
        )
        return Comparison(engine, choices, prompts, config, provenance).run(on_progress)


def run_record(config: RecordConfig, on_progress: OnProgress) -> RecordResult:
    file = read_prompt_file(Path(config.prompts))
    warnings = WarningCollector()
    flags = _engine_flags(config, on_progress)
    flags.args.enable_prefix_caching = False  # A cached block would never be computed.
    prompts = tokenize(
        file, flags, config.context, config.count, 0, lambda notice: on_progress(Progress(notice))
    )
    require_count(prompts, config.count, file)

    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure import caveats
    from kvfill.measure.backends.exactness import ExactnessCheck, sample_of
    from kvfill.measure.backends.in_process import running_engine
    from kvfill.measure.backends.recording import record_prompts
    from kvfill.plugins.discovery import PREFILL
    from kvfill.strategies.replay import Replay

    with (
        RecordingFolder(Path(config.out).expanduser()) as folder,
        running_engine(flags, PREFILL, warnings, on_progress) as engine,
    ):
        recorded = record_prompts(engine, folder, prompts, on_progress)
        folder.flush()
        on_progress(Progress("Checking a replay against a real prefill"))
        # The new files were hashed as they were written, and the others as they were kept.
        choice = {"name": Replay.name, "path": str(folder.folder), "verify": False}
        agrees = ExactnessCheck(engine, sample_of(prompts)).agrees(choice)
        warnings_found = [*engine.warnings(), *caveats.of_exactness("The recording", agrees)]
        return RecordResult(
            recorded=recorded,
            total=len(folder),
            agrees_with_prefill=agrees,
            warnings=warnings_found,
        )


def _engine_flags(config: EngineConfig, on_progress: OnProgress) -> EngineFlags:
    flags = EngineFlags(str(config.model) if config.model else None, config.engine_flags)
    if flags.left_out:
        names = ", ".join(flags.left_out)
        on_progress(Progress(f"Left out, as only a server's front end has a use for them: {names}"))
    return flags
