"""A comparison, from its config to its result."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from kvfill.errors import KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.config import (
    DEFAULT_COMPARE_CONTEXT,
    DEFAULT_COMPARE_COUNT,
    REAL,
    CompareConfig,
)
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.tokenizer import require_count, tokenize
from kvfill.measure.jobs.flags import engine_flags_of, prompt_file_of
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import CompareProvenance, CompareResult
from kvfill.text import counted


def run_compare(config: CompareConfig, on_progress: OnProgress) -> CompareResult:
    count = config.count or DEFAULT_COMPARE_COUNT
    file = prompt_file_of(config, count)

    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure.fills.choice import (
        check_choice,
        choices_to_compare,
        real_options,
        replay_of,
    )
    from kvfill.measure.fills.unrecorded import warn_of_unrecorded
    from kvfill.plugins.discovery import PREFILL

    def say(message: str) -> None:
        on_progress(Progress(message))

    warnings = WarningCollector()
    wanted = choices_to_compare(config, say)
    flags = engine_flags_of(config, on_progress)
    flags.args.enable_prefix_caching = False
    values_matter = flags.why_values_matter(flags.speculates) and not flags.has_dummy_weights
    if not config.strategies and (values_matter or not file):
        wanted.setdefault(REAL, REAL)
    if file:
        prompts = tokenize(file, flags, config.context, count, config.output_len, say)
        require_count(prompts, config.count, file)
        for choice in wanted.values():
            if choice and not real_options(choice):
                chosen = check_choice(choice)
                if chosen.recording and not chosen.stitches:
                    warn_of_unrecorded(prompts, chosen.recording)
    lengths = list(map(len, prompts)) if file else [_stitched_length(config, flags)] * count
    say(f"Comparing on {counted(len(lengths), 'prompt')}, as one batch.")

    from kvfill.measure.comparison.rounds import Comparison, require_room
    from kvfill.measure.comparison.stitched_runs import StitchedRuns
    from kvfill.measure.engines.local.engine import running_engine
    from kvfill.measure.engines.provenance import provenance_of
    from kvfill.measure.fills.record import record_prompts

    with running_engine(flags, PREFILL, warnings, on_progress) as engine, ExitStack() as cleanup:
        require_room(engine, lengths, config.output_len)
        stitched = StitchedRuns(engine, flags, wanted, lengths, on_progress)
        if not file:
            prompts = stitched.shared_prompts()
        scratch = ""
        if None in wanted.values():
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvfill-"))
            with RecordingFolder(Path(scratch)) as folder:
                record_prompts(engine, folder, prompts, on_progress)
        choices = {name: choice or replay_of(scratch) for name, choice in wanted.items()}
        choices |= stitched.choices
        for choice in choices.values():
            engine.set_strategy(choice)  # One that does not suit fails before the long part.
        engine.warnings()  # Shows theirs before it, too.
        provenance = CompareProvenance(
            **provenance_of(engine, flags).model_dump(),
            strategies=[check_choice(choice).description for choice in choices.values()],
            prompts=str(config.prompts or "stitched passages"),
            prompt_tokens=lengths,
            output_len=config.output_len,
            repeats=config.repeats,
        )
        own = {name: theirs for name, theirs in stitched.prompts.items() if theirs != prompts}
        return Comparison(engine, choices, prompts, config, provenance, own).run(on_progress)


def _stitched_length(config: CompareConfig, flags: EngineFlags) -> int:
    most = flags.model_config.max_model_len
    if (config.context or 2) + config.output_len > most:
        raise KVFillError(f"--context and --output-len are over the model's length of {most}")
    return config.context or min(DEFAULT_COMPARE_CONTEXT, most - config.output_len)
