"""A comparison, from its config to its result."""

import tempfile
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from kvfill.core.vllm.requirement import require
from kvfill.errors import KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.comparison.config import (
    DEFAULT_COMPARE_CONTEXT,
    DEFAULT_COMPARE_COUNT,
    CompareConfig,
)
from kvfill.measure.comparison.result import CompareProvenance, CompareResult
from kvfill.measure.config import REAL
from kvfill.measure.engines.features import CHECKED_KV, EXPERT_COUNTS
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.job_flags import engine_flags_of, prompt_file_of, strategy_in
from kvfill.measure.engines.tokenizer import require_count, tokenize
from kvfill.measure.fills.caveats import FillKind
from kvfill.measure.fills.fill import Fill
from kvfill.measure.progress import OnProgress, Progress
from kvfill.text import counted


def run_compare(config: CompareConfig, on_progress: OnProgress) -> CompareResult:
    count = config.count or DEFAULT_COMPARE_COUNT
    file = prompt_file_of(config, count)

    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure.comparison.strategies import fills_to_compare
    from kvfill.measure.fills.choice import fill_of, for_batch, replay_of
    from kvfill.plugins.discovery import PREFILL

    def say(message: str) -> None:
        on_progress(Progress(message))

    warnings = WarningCollector()
    # A strategy that was named is checked before vLLM is imported, which takes seconds.
    wanted = fills_to_compare(config, say) if config.strategies else {}
    flags = engine_flags_of(config, on_progress)
    require(CHECKED_KV, *[EXPERT_COUNTS] * flags.model_config.is_moe)
    if not config.strategies:
        if (choice := strategy_in(flags, on_progress)) is not None:
            config = config.model_copy(update={"strategies": [choice]})
        wanted = fills_to_compare(config, say)
    flags.args.enable_prefix_caching = False
    if not config.strategies and (flags.traits.needs_real_kv or not file):
        wanted.setdefault(REAL, fill_of(REAL))
    if file:
        prompts = tokenize(file, flags, config.context, count, config.output_len, say)
        require_count(prompts, config.count, file)
        for fill in wanted.values():
            if isinstance(fill, Fill) and fill.texts and not fill.tail_for(prompts):
                lacking = len(prompts) - fill.num_recorded(prompts)
                if lacking:
                    FillKind.NOT_RECORDED.warn(lacking=lacking, total=len(prompts))
    lengths = list(map(len, prompts)) if file else [_stitched_length(config, flags)] * count
    say(f"Comparing on {counted(len(lengths), 'prompt')}, as one batch.")

    from kvfill.measure.comparison.rounds import Comparison, require_room
    from kvfill.measure.engines.local.engine import running_engine
    from kvfill.measure.fills.record import record_prompts

    with running_engine(flags, PREFILL, warnings, on_progress) as engine, ExitStack() as cleanup:
        require_room(engine, lengths, config.output_len)

        def started(fill: Fill) -> Fill:
            """One that does not suit the engine fails here, before the long part."""
            fill = for_batch(fill, len(lengths))
            engine.set_strategy(fill.choice)
            return replace(fill, texts=engine.texts())

        fills = {name: started(each) for name, each in wanted.items() if isinstance(each, Fill)}
        if not file:  # Every run then has the passages of the first one that stitches.
            stitching = next((fill for fill in fills.values() if fill.stitches), None)
            workload = (stitching or started(fill_of(REAL))).workload(
                engine.info, config.output_len
            )
            prompts = list(workload.passages(lengths))
        if len(fills) < len(wanted):
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvfill-"))
            with RecordingFolder(Path(scratch)) as folder:
                record_prompts(engine, folder, prompts, on_progress)
            replay = started(fill_of(replay_of(scratch)))
            fills = {name: fills.get(name, replay) for name in wanted}
        tails = {
            name: config.uncached_prompt_tokens or fill.tail_for(prompts if file else None)
            for name, fill in fills.items()
        }
        engine.caveats()  # Shows theirs before it, too.
        provenance = CompareProvenance(
            **engine.provenance().model_dump(),
            strategies=[fill.description for fill in fills.values()],
            prompts=str(config.prompts or "stitched passages"),
            prompt_tokens=lengths,
            output_len=config.output_len,
            repeats=config.repeats,
        )
        choices = {name: fill.choice for name, fill in fills.items()}
        return Comparison(engine, choices, prompts, config, provenance, tails).run(on_progress)


def _stitched_length(config: CompareConfig, flags: EngineFlags) -> int:
    most = flags.model_config.max_model_len
    if (config.context or 2) + config.output_len > most:
        raise KVFillError(f"--context and --output-len are over the model's length of {most}")
    return config.context or min(DEFAULT_COMPARE_CONTEXT, most - config.output_len)
