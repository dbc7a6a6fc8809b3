"""A sweep, from its config to its result."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from kvfill.errors import KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.config import BenchConfig
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.jobs.flags import engine_flags_of, set_sweep_defaults
from kvfill.measure.progress import OnProgress
from kvfill.measure.prompts.files import read_prompt_file
from kvfill.measure.prompts.records import Entry
from kvfill.measure.results.models import BenchResult


def run_bench(config: BenchConfig, on_progress: OnProgress) -> BenchResult:
    file = (
        None
        if config.prompts is None
        else read_prompt_file(Path(config.prompts), config, config.count)
    )
    if config.url is not None:
        from kvfill.measure.jobs.bench_url import run_bench_on_url

        return run_bench_on_url(config.url, file, config, on_progress)

    from kvfill.measure.fills.choice import check_choice, waits_for_the_engine
    from kvfill.measure.fills.settle import settle_for_server, settle_on_engine
    from kvfill.plugins.discovery import PREFILL

    warnings = WarningCollector()
    at_start = PREFILL if waits_for_the_engine(config.strategy) else config.strategy
    flags = engine_flags_of(config, on_progress)
    set_sweep_defaults(flags)

    from kvfill.measure.backend import Backend
    from kvfill.measure.engines.local.engine import running_engine
    from kvfill.measure.engines.provenance import provenance_of
    from kvfill.measure.engines.server.launch import launched_server
    from kvfill.measure.sweep.grid import Sweep, bench_provenance
    from kvfill.measure.workload.requests import Workload, longest_context
    from kvfill.measure.workload.trace import read_requests

    requests = None
    if file:
        requests = read_requests(file, config.count, partial(_tokenized, flags), on_progress)
    with ExitStack() as stack:
        backend: Backend
        is_served = flags.args.data_parallel_size > 1
        if is_served:
            settled = settle_for_server(config, flags, on_progress)
            backend = server = stack.enter_context(
                launched_server(flags, settled.choice, config.stall_timeout, warnings, on_progress)
            )
            described = server.provenance
        else:
            backend = engine = stack.enter_context(
                running_engine(flags, at_start, warnings, on_progress)
            )
            settled = settle_on_engine(config, engine, flags, on_progress)
            described = provenance_of(engine, flags)
        chosen = check_choice(settled.choice)
        provenance = bench_provenance(described, chosen.description, config)
        provenance = provenance.model_copy(update={"strategy_reason": settled.reason})
        # A server finds by trial how long a real prefill keeps its requests apart.
        may_prefill = chosen.may_prefill and not is_served
        traffic = None
        if requests:
            traffic = requests.mix(
                longest_context(backend.info, config.output_len),
                kv_is_real=chosen.may_prefill or chosen.recording is not None,
                stitches=chosen.stitches,
            )
        workload = Workload(
            backend.info,
            config.output_len,
            may_prefill,
            chosen.recording,
            traffic,
            chosen.stitched_bank_mib,
        )
        return Sweep(backend, workload, config, provenance, on_progress).run()


def _tokenized(flags: EngineFlags, entries: Sequence[Entry]) -> Iterator[list[int]]:
    from kvfill.measure.engines.tokenizer import Encoder

    vocab, most = flags.model_config.get_vocab_size(), flags.model_config.max_model_len + 1
    with Encoder(flags) as encoder:
        for entry in entries:
            tokens = encoder.tokens(entry, most)
            if tokens and not 0 <= min(tokens) <= max(tokens) < vocab:
                raise KVFillError(
                    f"{entry.where}: a token is outside the vocabulary, which is 0 to {vocab - 1}"
                )
            yield tokens
