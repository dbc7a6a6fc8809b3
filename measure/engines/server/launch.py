"""Starts `vllm serve` on loopback, for what one engine in this process cannot do."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext

from kvfill.errors import EngineError, KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.engines.flags import EngineFlags, cause_of
from kvfill.measure.engines.local.engine import SERVING_WARNINGS, engine_info
from kvfill.measure.engines.provenance import describe_engine
from kvfill.measure.engines.server import connector
from kvfill.measure.engines.server.backend import Server
from kvfill.measure.engines.server.client import Client, ServerError
from kvfill.measure.process import keeper
from kvfill.measure.progress import OnProgress, Progress, warning_notice

HOST = "127.0.0.1"
# Its death is seen at once, so only a hang is waited out.
STALL_SECONDS = 600.0


class LaunchedServer(Server):
    """It also knows what its flags and its connectors say."""

    def __init__(
        self,
        client: Client,
        flags: EngineFlags,
        config: VllmConfig,
        notes: Path,
        collector: WarningCollector,
        on_progress: OnProgress,
    ) -> None:
        super().__init__(client, None, collector)
        self._notes, self._on_progress = notes, on_progress
        self._warnings: list[str] = []
        scheduling = config.scheduler_config
        config.model_config.max_model_len = self.info.max_model_len  # It may have been fitted.
        self.info = replace(
            engine_info(
                config, flags, scheduling.max_num_batched_tokens, self.info.num_speculative_tokens
            ),
            num_ranks=config.parallel_config.data_parallel_size,
            head_start_tokens=self.info.head_start_tokens,
        )
        self.limits = replace(self.limits, requests={"--max-num-seqs": scheduling.max_num_seqs})
        workers = [each.worker for each in connector.read_notes(notes) if each.worker]
        self.workers_per_rank = config.parallel_config.world_size
        self.provenance = describe_engine(config, flags, self.info, workers, self.kv_cache_tokens)

    def warnings(self) -> list[str]:
        """From every process. Each new one is also sent as a notice."""
        noted = [text for each in connector.read_notes(self._notes) for text in each.warnings]
        for warning in [*self._collector.messages, *noted]:
            if warning not in self._warnings and not warning.startswith(SERVING_WARNINGS):
                self._warnings.append(warning)
                self._on_progress(warning_notice(warning))
        return list(self._warnings)


@contextmanager
def launched_server(
    flags: EngineFlags,
    strategy: object,
    stall_seconds: float | None,
    warnings: WarningCollector,
    on_progress: OnProgress,
) -> Iterator[LaunchedServer]:
    """`warnings` are this process's, which a strategy may give before the server starts."""
    environment = os.environ.copy()  # Making the config changes ours.
    config = _checked_config(flags)
    ranks = flags.args.data_parallel_size
    on_progress(Progress(f"Starting vllm serve with {flags.model} on {ranks} ranks"))
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    # No other user's requests get in, and no other server that took the port is measured.
    key = secrets.token_hex(16)
    client = Client(f"http://{HOST}:{port}", key, stall_seconds or STALL_SECONDS)
    notes = Path(tempfile.mkdtemp(prefix="kvfill-"))
    environment = {"VLLM_HOST_IP": HOST} | environment
    environment |= {"VLLM_API_KEY": key, connector.FOLDER_VARIABLE: str(notes)}
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
    with kept(_command(flags, strategy, port), environment, notes) as process:
        try:
            _wait_until_up(client, process)
            server = LaunchedServer(client, flags, config, notes, warnings, on_progress)
            server.warnings()
            yield server
        except ServerError as error:
            causes = [each.error for each in connector.read_notes(notes) if each.error]
            raise (KVFillError(causes[0]) if causes else EngineError(error)) from error


@contextmanager
def kept(
    command: list[str], environment: Mapping[str, str], folder: Path
) -> Iterator[subprocess.Popen[bytes]]:
    """When this ends, or this process does, so do all of the command's, and the folder is gone."""
    process = subprocess.Popen(
        [sys.executable, "-I", keeper.__file__, folder, *command],
        env=environment,
        stdin=subprocess.PIPE,
        start_new_session=True,  # Ctrl-C, and a kill of our whole group, pass it by.
    )
    try:
        yield process
    finally:
        process.communicate()
        shutil.rmtree(folder, ignore_errors=True)


def _checked_config(flags: EngineFlags) -> VllmConfig:
    """What vLLM refuses is said here, and not only in the server's log."""
    try:
        return flags.args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        raise KVFillError(f"engine flags: {cause_of(error)}") from error


def _command(flags: EngineFlags, strategy: object, port: int) -> list[str]:
    transfer = {
        "kv_connector": connector.DecodeBenchConnector.__name__,
        "kv_connector_module_path": connector.__name__,
        "kv_role": "kv_both",
        "kv_connector_extra_config": {"strategy": strategy},
    }
    args = flags.args
    return [
        *(sys.executable, "-P", "-m", "vllm.entrypoints.cli.main", "serve", flags.model),
        *flags.server_words,
        *("--host", HOST, "--port", str(port), "--kv-transfer-config", json.dumps(transfer)),
        *("--max-model-len", str(args.max_model_len), "--stream-interval", "1"),
        "--enable-prefix-caching" if args.enable_prefix_caching else "--no-enable-prefix-caching",
        *["--skip-tokenizer-init"] * bool(args.skip_tokenizer_init),
        "--disable-uvicorn-access-log",
    ]


def _wait_until_up(client: Client, process: subprocess.Popen[bytes]) -> None:
    """With no limit of its own: a large model loads for long, and vLLM gives up by itself."""
    while (code := process.poll()) is None:
        with suppress(ServerError):
            client.get_json("/v1/models")
            return
        time.sleep(0.25)
    raise ServerError(f"the server failed to start: it exited with code {code}")
