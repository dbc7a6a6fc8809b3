"""Starts `vllm serve` on loopback, for what one engine in this process cannot do."""

import json
import math
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from vllm.config import VllmConfig
from vllm.usage.usage_lib import UsageContext

from kvfill.errors import EngineError, KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.backend import Run
from kvfill.measure.caveats import Caveat
from kvfill.measure.config import PATIENT_STALL_SECONDS, REAL, DeploymentConfig
from kvfill.measure.config_types import StrategyChoice
from kvfill.measure.engines.caveats import Announcer
from kvfill.measure.engines.flags import EngineFlags, cause_of
from kvfill.measure.engines.gpu_power import Gpus, mark_load
from kvfill.measure.engines.graphs import Graphs
from kvfill.measure.engines.http import connector
from kvfill.measure.engines.http.backend import Server
from kvfill.measure.engines.http.client import Client, ServerError
from kvfill.measure.engines.options import split_options
from kvfill.measure.engines.process import keeper
from kvfill.measure.engines.provenance import describe_engine, engine_info
from kvfill.measure.engines.recipe_connector import own_transfer_config
from kvfill.measure.engines.serve_flags import SERVER_FLAGS
from kvfill.measure.progress import OnProgress, Progress
from kvfill.text import counted

HOST = "127.0.0.1"
VLLM_COMMAND = "vllm.entrypoints.cli.main"
# A socket's path has 107 bytes at most, of which our folder and vLLM's name for it take 53.
LONGEST_BASE = 54
# One front-end process streams about 10,000 tokens/s, which this many requests can reach on a GPU.
REQUESTS_PER_FRONT_END, MOST_FRONT_ENDS_PER_RANK = 64, 4


class LaunchedServer(Server):
    """It also knows what its flags and its connectors say."""

    def __init__(
        self,
        client: Client,
        flags: EngineFlags,
        config: VllmConfig,
        notes: Path,
        announcer: Announcer,
        sampling: Mapping[str, float],
    ) -> None:
        super().__init__([client], None, announcer, sampling)
        self._notes = notes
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
        self._gpus = Gpus(worker.uuid for worker in workers)
        limits = [worker.graph_limit for worker in workers]
        self._graphs = Graphs(limits, config.parallel_config, flags.graph_flag)

    def run(self, prompts: Iterable[list[int]], output_len: int) -> Run:
        with self._gpus.watched() as readings:
            run = super().run(prompts, output_len)
        mark_load(run, readings)
        self._graphs.mark(run)
        return run

    def caveats(self) -> list[Caveat]:
        noted = connector.read_notes(self._notes)
        self._announcer.caveats(text for each in noted for text in each.warnings)
        return super().caveats()


@contextmanager
def launched_server(
    flags: EngineFlags,
    strategy: StrategyChoice,
    settings: DeploymentConfig,
    largest_batch: int,
    warnings: WarningCollector,
    on_progress: OnProgress,
) -> Iterator[LaunchedServer]:
    """`warnings` are this process's, which a strategy may give before the server starts."""
    environment = os.environ.copy()  # Making the config changes ours.
    config = _checked_config(flags)
    ranks = flags.args.data_parallel_size
    on_progress(Progress(f"Starting vllm serve with {flags.model} on {counted(ranks, 'rank')}"))
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    # No other user's requests get in, and no other server that took the port is measured.
    key = secrets.token_hex(16)
    client = Client(f"http://{HOST}:{port}", key, settings.stall_timeout or PATIENT_STALL_SECONDS)
    notes = _new_folder()
    environment = {"VLLM_HOST_IP": HOST} | environment
    environment |= {"VLLM_API_KEY": key, connector.FOLDER_VARIABLE: str(notes)}
    # vLLM does not always remove its sockets, so they go where the keeper will.
    environment["VLLM_RPC_BASE_PATH"] = str(notes)
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    del environment["VLLM_ENABLE_V1_MULTIPROCESSING"]
    command = [*_command(flags, config, strategy, port), *_front_ends(flags, config, largest_batch)]
    with kept(command, environment, notes) as process:
        try:
            _wait_until_up(client, process)
            if isinstance(strategy, dict) and strategy["name"] == REAL:
                on_progress(Progress("The server makes real KV, unless it has kept some"))
            announcer, sampling = Announcer(warnings, on_progress), settings.sampling_overrides()
            server = LaunchedServer(client, flags, config, notes, announcer, sampling)
            server.caveats()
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


def _new_folder() -> Path:
    base = os.environ.get("VLLM_RPC_BASE_PATH") or tempfile.gettempdir()
    is_short = len(os.fsencode(base)) <= LONGEST_BASE
    return Path(tempfile.mkdtemp(prefix="kvfill-", dir=base if is_short else "/tmp"))


def _checked_config(flags: EngineFlags) -> VllmConfig:
    """What vLLM refuses is said here, and not only in the server's log."""
    try:
        return flags.args.create_engine_config(UsageContext.OPENAI_API_SERVER)
    except Exception as error:
        raise KVFillError(f"engine flags: {cause_of(error)}") from error


def _front_ends(flags: EngineFlags, config: VllmConfig, largest_batch: int) -> list[str]:
    """The flag that asks for more processes than vLLM's one for each rank, if that is too few."""
    if any(option.name in SERVER_FLAGS for option in split_options(flags.server_words)):
        return []
    ranks = config.parallel_config.data_parallel_size
    # Each rank's engine core and workers keep a core busy, and so does the client.
    spare_cores = len(os.sched_getaffinity(0)) - ranks * (1 + config.parallel_config.world_size) - 1
    needed = math.ceil(largest_batch / REQUESTS_PER_FRONT_END)
    count = min(needed, MOST_FRONT_ENDS_PER_RANK * ranks, spare_cores)
    return ["--api-server-count", str(count)] if count > ranks else []


def _command(flags: EngineFlags, config: VllmConfig, strategy: object, port: int) -> list[str]:
    transfer = own_transfer_config(flags.replaced_transfer, connector.__name__, strategy)
    args, caches = flags.args, config.cache_config.enable_prefix_caching
    return [
        *(sys.executable, "-P", "-m", VLLM_COMMAND, "serve", flags.model),
        *flags.server_words,
        *("--host", HOST, "--port", str(port), "--kv-transfer-config", json.dumps(transfer)),
        *("--max-model-len", str(args.max_model_len), "--stream-interval", "1"),
        "--enable-prefix-caching" if caches else "--no-enable-prefix-caching",
        *(["--skip-tokenizer-init"] if args.skip_tokenizer_init else []),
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
