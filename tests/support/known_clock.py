"""A device whose every step takes a known time, under vLLM's own engine core, async scheduler and
connector calls. It is for checking a timer, and needs the latest vLLM.

    kvfill bench MODEL --distributed-executor-backend tests.support.known_clock.Executor
"""

import time

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.metrics.stats import SchedulerIterationDetails
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes

SAMPLED_TOKEN = 7


class WallClock:
    now = staticmethod(time.perf_counter)

    def wait_until(self, moment):
        while time.perf_counter() < moment:  # A sleep would wake late.
            pass


class VirtualClock:
    """Only the device moves it, so a test's result does not depend on the machine."""

    seconds = 0.0

    def now(self):
        return self.seconds

    def wait_until(self, moment):
        self.seconds = max(self.seconds, moment)


class Device:
    """What a test or a benchmark may set."""

    clock = WallClock()
    step_ms = 5.0
    num_blocks = 1000
    accepted_per_step = 2
    has_events = False


class PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self._output, self._ready_at = output, ready_at

    def get_kv_connector_output(self):
        return self._output.kv_connector_output

    def get_output(self):
        Device.clock.wait_until(self._ready_at)
        return self._output


class Worker:
    device = torch.device("cpu")

    def __init__(self, vllm_config):
        self.vllm_config = vllm_config
        self._spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.bfloat16,
        )
        self._idle_from = 0.0
        self._uncomputed = {}

    def __getattr__(self, name):
        """The engine makes many calls that mean nothing without a model."""
        return lambda *args, **kwargs: None

    def get_model(self):
        return torch.nn.Identity()

    def get_supported_tasks(self):
        return ("generate",)

    def get_supported_kv_cache_layouts(self):
        return ["LBNHC"]

    def get_kv_cache_layer_configs(self):
        return {"model.layers.0.attn": FullAttentionManager.layer_config(self._spec)}

    def determine_available_memory(self):
        return Device.num_blocks * self._spec.page_size_bytes

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def initialize_from_config(self, kv_cache_configs):
        config, (cache,) = self.vllm_config, kv_cache_configs
        kv_transfer_state._KV_CONNECTOR_AGENT = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache
        )
        layout = config.cache_config.get_resolved_kv_cache_layout()
        self._connector = ActiveKVConnector(config, allocate_kv_cache(cache, self.device, layout))

    def execute_model(self, step):
        if not step.total_num_scheduled_tokens:
            return self._connector.no_forward(step)
        for new in step.scheduled_new_reqs:
            self._uncomputed[new.req_id] = len(new.prefill_token_ids) - new.num_computed_tokens
        self._connector.pre_forward(step)
        self._step = step
        return None

    def sample_tokens(self, grammar):
        scheduled = self._step.num_scheduled_tokens
        output = ModelRunnerOutput(
            req_ids=list(scheduled),
            sampled_token_ids=[self._sample(*request) for request in scheduled.items()],
            kv_connector_output=self._connector.post_forward(self._step.finished_req_ids),
        )
        if Device.has_events:
            decoding = len(scheduled), self._step.total_num_scheduled_tokens
            output.iteration_records = [
                SchedulerIterationDetails(0, 0, 0, *decoding, elapsed_ms=Device.step_ms)
            ]
        self._idle_from = max(self._idle_from, Device.clock.now()) + Device.step_ms / 1000
        return PendingOutput(output, self._idle_from)

    def _sample(self, request_id, num_scheduled):
        if request_id not in self._uncomputed:
            drafts = self._step.scheduled_spec_decode_tokens.get(request_id, ())
            return [SAMPLED_TOKEN] * (1 + min(len(drafts), Device.accepted_per_step))
        self._uncomputed[request_id] -= num_scheduled
        if self._uncomputed[request_id] > 0:
            return []
        del self._uncomputed[request_id]
        return [SAMPLED_TOKEN]


class Executor(UniProcExecutor):
    def _init_executor(self):
        # As on a GPU. The CPU platform turns it off, and the scheduler is built after this.
        self.vllm_config.scheduler_config.async_scheduling = True
        self.driver_worker = Worker(self.vllm_config)


FLAGS = ["--enforce-eager", "--distributed-executor-backend", f"{__name__}.Executor"]
