"""A deployment that is already running, behind `--url`. It needs neither vLLM nor torch."""

import itertools
import json
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path

import kvfill
from kvfill.core.recording.replay.stitching import DEFAULT_BANK_MIB, Stitching
from kvfill.core.recording.replay.texts import Texts
from kvfill.errors import KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.config import (
    AUTO,
    PATIENT_STALL_SECONDS,
    REAL,
    STALL_SECONDS,
    DeploymentConfig,
)
from kvfill.measure.deployments.opened import Opened
from kvfill.measure.engines.caveats import Announcer
from kvfill.measure.engines.http.backend import Server
from kvfill.measure.engines.http.client import Client, StatusError
from kvfill.measure.engines.options import split_options
from kvfill.measure.fills.caveats import FillKind
from kvfill.measure.fills.fill import Fill
from kvfill.measure.inputs.contents import Prompt
from kvfill.measure.progress import OnProgress, Progress, ignore
from kvfill.measure.results.models import Provenance, Sampling

UNKNOWN = "unknown"
# `kvfill.plugins` has these names too, but takes torch to import.
PREFILL, REPLAY = "prefill", "replay"
TOKENIZED_AT_ONCE = 16
REMEDY = 'Give its connector "strategy": "real".'
CONNECTOR = {"kv_connector": "KVFillConnector", "kv_role": "kv_both"}


class RunningServer:
    def __init__(self, config: DeploymentConfig, on_progress: OnProgress) -> None:
        wanted, seed, clients = _wanted_strategy(config), _seed(config), _clients(config)
        recording = None
        if config.recording:  # Only this needs torch.
            from kvfill.core.recording.reader import RecordingReader

            recording = RecordingReader(Path(config.recording).expanduser())

        on_progress(Progress(f"Measuring the server at {', '.join(c.url for c in clients)}"))
        model = str(config.model) if config.model else None
        announcer = Announcer(WarningCollector(), ignore)
        server = self._server = Server(clients, model, announcer, config.sampling_overrides(), seed)
        if getattr(config, "uncached_prompt_tokens", None) and not server.probe.takes_tails:
            raise KVFillError(
                "--uncached-prompt-tokens needs the server to have this release of kvfill"
            )
        name, fidelities = _served_strategy(server, wanted), server.probe.accounts.fidelities
        described = self._provenance = _provenance(server, config)
        # vLLM does not say what it runs on, and a GPU is the likely case.
        server.info = replace(server.info, is_on_gpu=described.vllm != UNKNOWN)
        if described.devices is None:
            on_progress(Progress("It does not say how many devices it has: --devices gives them."))
        if "stitched" in fidelities and not (recording or server.probe.texts):
            FillKind.OTHER_TEXT.warn()
        if "synthetic" in fidelities and described.expert_parallel:
            FillKind.SYNTHETIC_FILL.warn(why="it has experts", remedy=REMEDY)
        elif "synthetic" in fidelities:
            notice = (
                "A synthetic fill can be several percent off for a model with experts or sparse "
                f"attention; the server's log says if this is one. {REMEDY}"
            )
            on_progress(Progress(notice))
        texts = server.probe.texts
        if recording and not texts:
            # Without stitching, a replay is exact only for the recorded prompts themselves.
            stitches = name != REPLAY or "stitched" in fidelities
            texts = Texts.of(
                recording, Stitching.of(recording.manifest, DEFAULT_BANK_MIB) if stitches else None
            )
        may_prefill = name == PREFILL or (name == REPLAY and not fidelities - {"exact"})
        self._fill = Fill(
            name,
            name,
            {"name": name},
            may_prefill,
            False,
            texts,
            takes_tails=server.probe.takes_tails,
        )

    def open(self, largest_batch: int) -> AbstractContextManager[Opened]:
        return nullcontext(Opened(self._server, self._fill, self._provenance))

    def tokenize(self, entries: Sequence[Prompt]) -> Iterator[list[int]]:
        for first in range(0, len(entries), TOKENIZED_AT_ONCE):
            some = entries[first : first + TOKENIZED_AT_ONCE]
            texts = [each.chat or {"prompt": each.text} for each in some if each.token_ids is None]
            try:
                answers = iter(self._server.tokenize(texts))
            except StatusError as error:
                raise KVFillError(
                    f"cannot tokenize the prompts from {some[0].where} on: {error}"
                ) from None
            for entry in some:
                if not all(0 <= token < 1 << 31 for token in entry.token_ids or ()):
                    raise KVFillError(f"{entry.where}: a token is outside every vocabulary")
                yield next(answers) if entry.token_ids is None else entry.token_ids


def _clients(config: DeploymentConfig) -> list[Client]:
    key = config.api_key.get_secret_value() if config.api_key else os.environ.get("VLLM_API_KEY")
    patience = PATIENT_STALL_SECONDS if config.strategy == PREFILL else STALL_SECONDS
    urls = [config.url] if isinstance(config.url, str) else config.url or ()
    clients = [Client(url, key, config.stall_timeout or patience) for url in urls]
    return list({client.url: client for client in clients}.values())


def _wanted_strategy(config: DeploymentConfig) -> str | None:
    """None for whichever the server has."""
    if config.strategy == AUTO:
        return None
    if not isinstance(config.strategy, str):
        raise KVFillError(
            "with --url, a strategy's options belong in the server's --kv-transfer-config; "
            "--strategy takes only a name, to check the server against"
        )
    return config.strategy


def _seed(config: DeploymentConfig) -> int:
    overrides = [
        [f"--{each.flag}", *each.values] for each in config.overrides if each.values is not None
    ]
    options = split_options([*config.engine_flags, *itertools.chain(*overrides)])
    if others := [option.name for option in options if option.name != "--seed"]:
        raise KVFillError(f"with --url the server has its own flags: leave out {', '.join(others)}")
    given = re.fullmatch(r"--seed[ =](-?[0-9]+)", " ".join(options[-1].words)) if options else None
    if options and not given:
        raise KVFillError("--seed takes a whole number")
    return int(given[1]) if given else 0


def _served_strategy(server: Server, wanted: str | None) -> str:
    probe, served = server.probe.accounts, server.probe.strategy
    name = f"the server at {server.front_ends.first.url}"
    if served and not probe.has_connector:
        raise KVFillError(
            f"{name} has the connector, but neither its streams nor its /metrics show what it "
            "fills: measure it with no router and no --disable-log-stats, or on vLLM 0.35 or later"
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
    is_real = wanted == REAL and served == REPLAY
    if wanted and served not in (wanted, None) and ":" not in wanted and not is_real:
        raise KVFillError(f"{name} fills with {served}, not {wanted}: leave out --strategy")
    return served or UNKNOWN


def _provenance(server: Server, config: DeploymentConfig) -> Provenance:
    """The server's as far as it tells, but `kvfill` and `python` are the client's."""
    client, version = server.front_ends.first, UNKNOWN
    with suppress(KVFillError, LookupError, TypeError):
        version = client.quote(client.get_json("/version")["version"])
    info, cache_dtype = server.info, server.metrics.cache_config.get("cache_dtype", "auto")
    # Behind a router, one reply does not show how many servers there are.
    is_known = bool(server.metrics) and server.probe.fingerprint.startswith("vllm-")
    # Otherwise it hides its parallelism.
    is_known &= server.parallel_size("dp") >= server.metrics.of_front_end(0).num_ranks
    return Provenance(
        model=server.card.root,
        url=" ".join(each.url for each in server.front_ends.clients),
        dtype=UNKNOWN,
        seed=info.seed,
        hardware=UNKNOWN,
        kvfill=kvfill.__version__,
        vllm=version,
        torch=UNKNOWN,
        python=platform.python_version(),
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        devices=config.devices or (server.workers_per_rank * info.num_ranks if is_known else None),
        tensor_parallel_size=server.parallel_size("tp") if is_known else None,
        pipeline_parallel_size=server.parallel_size("pp") if is_known else None,
        data_parallel_size=info.num_ranks if server.metrics else None,
        expert_parallel="-ep-" in server.probe.fingerprint if is_known else None,
        max_model_len=server.card.max_model_len,
        kv_cache_tokens=server.kv_cache_tokens,
        kv_cache_dtype=None if cache_dtype == "auto" else client.quote(cache_dtype),
        num_speculative_tokens=info.num_speculative_tokens if server.metrics else None,
        sampling=Sampling.model_validate(config.sampling_overrides()),
    )
