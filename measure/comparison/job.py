"""A comparison, from its config to its result."""

import tempfile
from contextlib import ExitStack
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
from kvfill.measure.fills.fill import Fill
from kvfill.measure.progress import OnProgress, Progress
from kvfill.text import counted


def run_compare(config: CompareConfig, on_progress: OnProgress) -> CompareResult:
    count = config.count or DEFAULT_COMPARE_COUNT
    file = prompt_file_of(config, count)

    from kvfill.core.recording.folder import RecordingFolder
    from kvfill.measure.comparison.strategies import fills_to_compare
    from kvfill.measure.fills.choice import Real, RealOptions, fill_of, replay_of, stitching_of
    from kvfill.measure.fills.unrecorded import warn_of_unrecorded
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
    values_matter = flags.why_values_matter(flags.speculates) and not flags.has_dummy_weights
    if not config.strategies and (values_matter or not file):
        wanted.setdefault(REAL, Real(RealOptions()))
    if file:
        prompts = tokenize(file, flags, config.context, count, config.output_len, say)
        require_count(prompts, config.count, file)
        for fill in wanted.values():
            if isinstance(fill, Fill) and fill.recording and not fill.stitches:
                warn_of_unrecorded(prompts, fill.recording)
    lengths = list(map(len, prompts)) if file else [_stitched_length(config, flags)] * count
    say(f"Comparing on {counted(len(lengths), 'prompt')}, as one batch.")

    from kvfill.measure.comparison.rounds import Comparison, require_room
    from kvfill.measure.engines.local.engine import running_engine
    from kvfill.measure.fills.auto import making_real_kv
    from kvfill.measure.fills.record import record_prompts
    from kvfill.measure.fills.starter import cached_starter

    with running_engine(flags, PREFILL, warnings, on_progress) as engine, ExitStack() as cleanup:
        require_room(engine, lengths, config.output_len)

        def real(options: RealOptions) -> Fill:
            with making_real_kv():
                starter = cached_starter(engine, flags, options, len(lengths), on_progress)
            return fill_of(stitching_of(starter))

        def passages_of(fill: Fill) -> list[list[int]]:
            return list(fill.workload(engine.info, config.output_len).passages(lengths))

        reals = {
            name: real(each.options) for name, each in wanted.items() if isinstance(each, Real)
        }
        fills = {name: each for name, each in (wanted | reals).items() if isinstance(each, Fill)}
        if not file:  # Every run then has the passages of the first one that stitches.
            stitching = (fill for fill in fills.values() if fill.stitches)
            prompts = passages_of(next(stitching, None) or real(RealOptions()))
        if len(fills) < len(wanted):
            scratch = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="kvfill-"))
            with RecordingFolder(Path(scratch)) as folder:
                record_prompts(engine, folder, prompts, on_progress)
            replay = fill_of(replay_of(scratch))
            fills = {name: fills.get(name, replay) for name in wanted}
        for fill in fills.values():
            engine.set_strategy(fill.choice)  # One that does not suit fails before the long part.
        own = {name: ours for name, fill in reals.items() if (ours := passages_of(fill)) != prompts}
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
        return Comparison(engine, choices, prompts, config, provenance, own).run(on_progress)


def _stitched_length(config: CompareConfig, flags: EngineFlags) -> int:
    most = flags.model_config.max_model_len
    if (config.context or 2) + config.output_len > most:
        raise KVFillError(f"--context and --output-len are over the model's length of {most}")
    return config.context or min(DEFAULT_COMPARE_CONTEXT, most - config.output_len)
