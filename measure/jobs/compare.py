"""A comparison, from its config to its result."""

import tempfile
from contextlib import ExitStack
from pathlib import Path

from kvfill.log import WarningCollector
from kvfill.measure.config import (
    DEFAULT_COMPARE_COUNT,
    CompareConfig,
)
from kvfill.measure.jobs.flags import engine_flags_of
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.prompts.files import read_prompt_file
from kvfill.measure.prompts.tokenize import require_count, tokenize
from kvfill.measure.results import (
    CompareProvenance,
    CompareResult,
)
from kvfill.text import counted


def run_compare(config: CompareConfig, on_progress: OnProgress) -> CompareResult:
    file = read_prompt_file(Path(config.prompts), config, config.count or DEFAULT_COMPARE_COUNT)
    file.require_text()

    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure.choices import check_choice, choices_to_compare, replay_of
    from kvfill.measure.coverage import warn_of_unrecorded
    from kvfill.plugins.discovery import PREFILL

    def say(message: str) -> None:
        on_progress(Progress(message))

    warnings = WarningCollector()
    wanted = choices_to_compare(config, say)
    flags = engine_flags_of(config, on_progress)
    flags.args.enable_prefix_caching = False
    count = config.count or DEFAULT_COMPARE_COUNT
    prompts = tokenize(file, flags, config.context, count, config.output_len, say)
    require_count(prompts, config.count, file)
    say(f"Comparing on {counted(len(prompts), 'prompt')}, as one batch.")
    for choice in filter(None, wanted.values()):
        if recording := check_choice(choice).recording:
            warn_of_unrecorded(prompts, recording)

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
