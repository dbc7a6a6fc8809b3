"""A device whose every step takes a known time, under vLLM's own engine core, async scheduler and
connector calls. It is for checking a timer, and needs the latest vLLM.

    kvfill bench MODEL --distributed-executor-backend tests.support.known_clock.Executor

In another process, `--additional-config '{"device": {"step_ms": 20}}'` sets what `Device` has.
"""

import json
import os
import time
from types import SimpleNamespace
from typing import ClassVar

import torch
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.third_party import pynvml
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.cudagraph_utils import make_cudagraph_stats
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache
from vllm.v1.worker.worker_base import CompilationTimes

from kvfill.measure.engines.http import connector
from kvfill.measure.engines.provenance import describe_device
from tests.support.graphs import dispatcher_of, give_graphs
from tests.support.groups import PLANS_WHOLE_MODEL
from tests.support.sampling import note_sampling

SAMPLED_TOKEN = 7


class WallClock:
    now = staticmethod(time.perf_counter)

    def wait_until(self, moment):
        while time.perf_counter() < moment:  # A sleep would wake late.
            pass


class SleepingClock(WallClock):
    """As a wait for a GPU does, it lets a server's other threads run."""

    def wait_until(self, moment):
        time.sleep(max(0, moment - time.perf_counter()))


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
    step_ms = 5.0  # on each pipeline stage
    ms_per_request = 0.0  # on top of that
    # And for each token that is prefilled: by itself, and for each thousand tokens before it.
    ms_per_token = ms_per_token_and_1k = 0.0
    host_ms = 0.0  # after each step, which only async scheduling hides
    is_async = True
    compile_ms = 0.0  # on the sampler's first use with a batch of each power of two
    num_blocks = 1000
    accepted_per_step = 2
    is_gpu = False  # one with events and NVML
    graphs = None  # what `give_graphs` takes
    core = None  # of the processor, for the engine alone
    sampling_log = None  # a file that gets each request's length and sampling, as JSON lines
    ms_to_admit = 0.0  # of the host's time for each request, in which the device has no work
    steps: ClassVar[list] = []  # when each began and ended on the device
    busy_until = 0.0  # when the work that its stream has been given will be done


class Event:
    """As CUDA's, it takes the time at which the stream gets to it."""

    def __init__(self, device, enable_timing):
        assert (device, enable_timing) == ("cuda", True)

    def record(self):
        self._at = max(Device.busy_until, Device.clock.now())

    def synchronize(self):
        Device.clock.wait_until(self._at)

    def elapsed_time(self, end):
        assert end._at <= Device.clock.now(), "both events must be complete"
        return (end._at - self._at) * 1000


def become_a_gpu(config):
    """In what torch and NVML answer."""

    def power_mw(seconds):
        now = Device.clock.now()
        busy = sum(max(0, min(end, now) - max(start, now - seconds)) for start, end in Device.steps)
        Device.clock.wait_until(now + 0.001)
        return 697_000 if busy > 0.6 * seconds else 70_000 + 627_000 * busy / seconds

    config.device_config.device_type = "cuda"
    torch.Event = Event
    torch.cuda.get_device_name = lambda device: "a known clock"
    torch.cuda.get_device_properties = lambda device: SimpleNamespace(uuid="0123")
    # A server's connector asks its cache, which stays on the CPU.
    connector.describe_device = lambda _, config: describe_device(torch.device("cuda"), config)
    answer_for_nvml(power_mw)


def answer_for_nvml(power_mw):
    """`power_mw` gives the mean over the last seconds, of which NVML's plain call takes one."""

    def fields(handle, names):
        assert names == [pynvml.NVML_FI_DEV_POWER_INSTANT]
        field = pynvml.c_nvmlFieldValue_t(nvmlReturn=pynvml.NVML_SUCCESS)
        field.value.uiVal = round(power_mw(0.025))
        return [field]

    pynvml.nvmlInit = lambda: None
    pynvml.nvmlDeviceGetCount = lambda: 1
    pynvml.nvmlDeviceGetHandleByUUID = {"GPU-0123": "card"}.__getitem__
    pynvml.nvmlDeviceGetClockInfo = lambda handle, kind: {pynvml.NVML_CLOCK_SM: 1830}[kind]
    pynvml.nvmlDeviceGetPowerUsage = lambda handle: power_mw(1)
    pynvml.nvmlDeviceGetFieldValues = fields


class PendingOutput(AsyncModelRunnerOutput):
    def __init__(self, output, ready_at):
        self._output, self._ready_at = output, ready_at

    def get_kv_connector_output(self):
        return self._output.kv_connector_output

    def get_output(self):
        Device.clock.wait_until(self._ready_at + Device.host_ms / 1000)
        return self._output


class Worker:
    def __init__(self, vllm_config):
        self.device = torch.device("cuda" if Device.is_gpu else "cpu")
        self.vllm_config = vllm_config
        self._spec = AttentionSpec(
            block_size=vllm_config.cache_config.block_size,
            num_kv_heads=1,
            head_size=1,
            dtype=torch.bfloat16,
        )
        self._idle_from = [0.0] * vllm_config.parallel_config.pipeline_parallel_size
        self._sampled_at = {}
        self._samples, self._compiled = False, set()
        self._dispatch = dispatcher_of(vllm_config) if Device.graphs is not None else None
        self._uncomputed, self._prompt_lengths = {}, {}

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
        config, cache = self.vllm_config, kv_cache_configs[0]
        kv_transfer_state._KV_CONNECTOR_AGENT = KVConnectorFactory.create_connector(
            config, KVConnectorRole.WORKER, cache
        )
        layout = config.cache_config.get_resolved_kv_cache_layout()
        tensors = allocate_kv_cache(cache, torch.device("cpu"), layout)
        arguments = (cache, tensors, None) if PLANS_WHOLE_MODEL else (tensors,)
        self._connector = ActiveKVConnector(config, *arguments)

    def execute_model(self, step):
        for name in step.finished_req_ids:
            self._sampled_at.pop(name, None)
            self._prompt_lengths.pop(name, None)
        if not step.total_num_scheduled_tokens:
            return self._connector.no_forward(step)
        for new in step.scheduled_new_reqs:
            if Device.ms_to_admit:
                Device.clock.wait_until(Device.clock.now() + Device.ms_to_admit / 1000)
            self._uncomputed[new.req_id] = len(new.prefill_token_ids) - new.num_computed_tokens
            self._prompt_lengths[new.req_id] = len(new.prefill_token_ids)
            self._samples = new.sampling_params.temperature > 0
            if Device.sampling_log:
                note_sampling(Device.sampling_log, new.prefill_token_ids, new.sampling_params)
        self._connector.pre_forward(step)
        self._step = step
        return None

    def sample_tokens(self, grammar):
        scheduled = self._step.num_scheduled_tokens
        prefill_ms = sum(self._prefill_ms(*request) for request in scheduled.items())
        output = ModelRunnerOutput(
            req_ids=list(scheduled),
            sampled_token_ids=[self._sample(*request) for request in scheduled.items()],
            kv_connector_output=self._connector.post_forward(self._step.finished_req_ids),
        )
        if self._dispatch and self.vllm_config.observability_config.cudagraph_metrics:
            tokens = self._step.total_num_scheduled_tokens
            output.cudagraph_stats = make_cudagraph_stats(self._dispatch(len(scheduled)), tokens)
        if self._samples and len(scheduled).bit_length() not in self._compiled:
            self._compiled.add(len(scheduled).bit_length())
            Device.clock.wait_until(Device.clock.now() + Device.compile_ms / 1000)
        return PendingOutput(output, self._pass_through_stages(scheduled, prefill_ms))

    def _prefill_ms(self, request_id, num_scheduled):
        if request_id not in self._uncomputed:
            return 0
        middle = self._prompt_lengths[request_id] - self._uncomputed[request_id] + num_scheduled / 2
        each = Device.ms_per_token + Device.ms_per_token_and_1k * middle / 1000
        return (num_scheduled - 1) * each

    def _pass_through_stages(self, requests, prefill_ms):
        """When the last one is done. The first needs each request's token from the step before."""
        moment = max(Device.clock.now(), *(self._sampled_at.get(name, 0) for name in requests))
        seconds = (Device.step_ms + Device.ms_per_request * len(requests) + prefill_ms) / 1000
        for stage, idle_from in enumerate(self._idle_from):
            moment = self._idle_from[stage] = max(moment, idle_from) + seconds
        # A prompt's next chunk needs only the KV, which each stage has once it is done with this.
        self._sampled_at |= {name: moment for name in requests if name not in self._uncomputed}
        Device.busy_until = moment
        if Device.is_gpu:
            Device.steps.append((moment - seconds, moment))
        return moment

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
    supports_pp = True  # Its one worker plays every stage.

    def _init_executor(self):
        if settings := self.vllm_config.additional_config.get("device"):
            Device.clock = SleepingClock()
            for name, value in settings.items():
                setattr(Device, name, value)
        if Device.core is not None:
            os.sched_setaffinity(0, {Device.core})
        # As on a GPU. The CPU platform turns it off, and the scheduler is built after this.
        self.vllm_config.scheduler_config.async_scheduling = Device.is_async
        if Device.is_gpu:
            become_a_gpu(self.vllm_config)
        if settings and Device.is_gpu:  # A rank checks its config again, as the CPU platform's.
            type(self.vllm_config).__post_init__ = lambda config: None
        if Device.graphs is not None:
            give_graphs(self.vllm_config, **Device.graphs)
        self.driver_worker = Worker(self.vllm_config)

    def collective_rpc(self, method, *args, **kwargs):
        answers = super().collective_rpc(method, *args, **kwargs)
        if method in ("get_kv_cache_layer_configs", "determine_available_memory"):
            return answers * self.parallel_config.pipeline_parallel_size
        return answers


FLAGS = ["--enforce-eager", "--distributed-executor-backend", f"{__name__}.Executor"]


def flags_with(**device):
    return [*FLAGS, "--additional-config", json.dumps({"device": device})]
