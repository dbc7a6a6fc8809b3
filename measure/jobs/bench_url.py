"""A sweep of a server that is already running. It needs no vLLM."""

import json
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import kvfill
from kvfill.errors import KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.config import AUTO, REAL, BenchConfig
from kvfill.measure.engines.serve_flags import split_options
from kvfill.measure.engines.server.backend import Server
from kvfill.measure.engines.server.client import Client, StatusError
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.prompts.files import PromptFile
from kvfill.measure.prompts.records import Entry
from kvfill.measure.results.models import BenchResult, Provenance
from kvfill.measure.sweep.grid import Sweep, bench_provenance
from kvfill.measure.workload.requests import Workload, longest_context
from kvfill.measure.workload.trace import read_requests

UNKNOWN = "unknown"
# `kvfill.plugins` has these names too, but takes torch to import.
PREFILL, REPLAY = "prefill", "replay"
# A real prefill of a long prompt is silent for minutes.
STALL_SECONDS, PREFILL_STALL_SECONDS = 60.0, 600.0
TOKENIZED_AT_ONCE = 16
SYNTHETIC = (
    "A synthetic fill can be several percent off for a model with experts or sparse attention"
)
CURE = 'Replay a recording with "on_miss": "stitch" for real KV.'
CONNECTOR = {
    "kv_connector": "KVFillConnector",
    "kv_role": "kv_both",
    "kv_connector_extra_config": {"strategy": "random"},
}


def run_bench_on_url(
    url: str, file: PromptFile | None, config: BenchConfig, on_progress: OnProgress
) -> BenchResult:
    wanted, seed = _wanted_strategy(config), _seed(config)
    key = config.api_key.get_secret_value() if config.api_key else os.environ.get("VLLM_API_KEY")
    patience = PREFILL_STALL_SECONDS if wanted == PREFILL else STALL_SECONDS
    client = Client(url, key, config.stall_timeout or patience)
    recording = bank_mib = None
    if config.recording:  # Only this needs torch.
        from kvfill.core.recording.reader import Recording
        from kvfill.measure.workload.passages import DEFAULT_BANK_MIB

        recording, bank_mib = Recording(Path(config.recording).expanduser()), DEFAULT_BANK_MIB

    on_progress(Progress(f"Measuring the server at {client.url}"))
    warnings = WarningCollector()
    server = Server(client, str(config.model) if config.model else None, warnings, seed)
    strategy = _served_strategy(server, client, wanted)
    described = _provenance(server, client, config.devices)
    if described.devices is None:
        on_progress(Progress("It does not say how many devices it has: --devices gives them."))
    stitches = "stitched" in server.probe.fidelities
    if stitches and not recording:
        warnings.add(
            "The server stitches passages, but the prompts are not their text, which n-gram "
            "drafting reads and the first step continues: give its folder with --recording."
        )
    if "synthetic" in server.probe.fidelities:
        if described.expert_parallel:
            warnings.add(f"{SYNTHETIC}, as this one is. {CURE}")
        else:
            on_progress(Progress(f"{SYNTHETIC}; the server's log says if this is one. {CURE}"))
    if strategy == REPLAY and not stitches:
        bank_mib = None  # It is exact only for the recorded prompts themselves.
    traffic = None
    if file:
        traffic = read_requests(file, config.count, partial(_tokenized, server), on_progress).mix(
            longest_context(server.info, config.output_len),
            kv_is_real=strategy in (PREFILL, REPLAY),
            stitches=stitches and recording is not None,
        )
    workload = Workload(server.info, config.output_len, False, recording, traffic, bank_mib)
    provenance = bench_provenance(described, {"name": strategy}, config)
    return Sweep(server, workload, config, provenance, on_progress).run()


def _tokenized(server: Server, entries: Sequence[Entry]) -> Iterator[list[int]]:
    for first in range(0, len(entries), TOKENIZED_AT_ONCE):
        some = entries[first : first + TOKENIZED_AT_ONCE]
        texts = [entry.chat or {"prompt": entry.text} for entry in some if entry.token_ids is None]
        try:
            answers = iter(server.tokenize(texts))
        except StatusError as error:
            raise KVFillError(
                f"cannot tokenize the prompts from {some[0].where} on: {error}"
            ) from None
        for entry in some:
            if not all(0 <= token < 1 << 31 for token in entry.token_ids or ()):
                raise KVFillError(f"{entry.where}: a token is outside every vocabulary")
            yield next(answers) if entry.token_ids is None else entry.token_ids


def _wanted_strategy(config: BenchConfig) -> str | None:
    """None for whichever the server has."""
    if "strategy" not in config.model_fields_set or config.strategy == AUTO:
        return None
    if not isinstance(config.strategy, str):
        raise KVFillError(
            "with --url, a strategy's options belong in the server's --kv-transfer-config; "
            "--strategy takes only a name, to check the server against"
        )
    return REPLAY if config.strategy == REAL else config.strategy


def _seed(config: BenchConfig) -> int:
    options = split_options(config.engine_flags)
    if others := [option.name for option in options if option.name != "--seed"]:
        raise KVFillError(f"with --url the server has its own flags: leave out {', '.join(others)}")
    given = re.fullmatch(r"--seed[ =](-?[0-9]+)", " ".join(options[-1].words)) if options else None
    if options and not given:
        raise KVFillError("--seed takes a whole number")
    return int(given[1]) if given else 0


def _served_strategy(server: Server, client: Client, wanted: str | None) -> str:
    probe, name = server.probe, f"the server at {client.url}"
    served = server.strategy()
    if served and not probe.has_connector:
        raise KVFillError(
            f"{name} has the connector, but neither its streams nor its /metrics show what it "
            "fills: measure it with no router and no --disable-log-stats, or on vLLM 0.35"
        )
    if wanted == PREFILL:
        if probe.fidelities or not probe.prefilled_tokens:
            raise KVFillError(
                f"{name} fills its prompts: a real prefill needs one with no connector"
            )
        return PREFILL
    if not probe.has_connector:
        raise KVFillError(
            f"{name} shows no sign of kvfill's connector. Measure its real prefill with "
            "--strategy prefill, or install kvfill there and add to `vllm serve`: "
            f"--kv-transfer-config '{json.dumps(CONNECTOR)}'"
        )
    if wanted and served not in (wanted, None) and ":" not in wanted:
        raise KVFillError(f"{name} fills with {served}, not {wanted}: leave out --strategy")
    return served or UNKNOWN


def _provenance(server: Server, client: Client, devices: int | None) -> Provenance:
    """The server's as far as it tells, but `kvfill` and `python` are the client's."""
    version = UNKNOWN
    with suppress(KVFillError, LookupError, TypeError):
        version = client.quote(client.get_json("/version")["version"])
    info, cache_dtype = server.info, server.metrics.cache_config.get("cache_dtype", "auto")
    # Behind a router, one reply does not show how many servers there are.
    is_known = bool(server.metrics) and server.fingerprint.startswith("vllm-")
    is_known &= server.parallel_size("dp") >= info.num_ranks  # or it hides its parallelism
    return Provenance(
        model=server.card.root,
        url=client.url,
        dtype=UNKNOWN,
        seed=info.seed,
        hardware=UNKNOWN,
        kvfill=kvfill.__version__,
        vllm=version,
        torch=UNKNOWN,
        python=platform.python_version(),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        devices=devices or (server.workers_per_rank * info.num_ranks if is_known else None),
        tensor_parallel_size=server.parallel_size("tp") if is_known else None,
        pipeline_parallel_size=server.parallel_size("pp") if is_known else None,
        data_parallel_size=info.num_ranks if server.metrics else None,
        expert_parallel="-ep-" in server.fingerprint if is_known else None,
        max_model_len=server.card.max_model_len,
        kv_cache_tokens=server.kv_cache_tokens,
        kv_cache_dtype=None if cache_dtype == "auto" else client.quote(cache_dtype),
        num_speculative_tokens=info.num_speculative_tokens if server.metrics else None,
    )
