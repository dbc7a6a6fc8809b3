"""A vLLM engine in this process, which times batches.

A server's front end processes the outputs in another process, so here that is not done at all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import TYPE_CHECKING, Concatenate, ParamSpec, TypeVar

from vllm.config import KVTransferConfig
from vllm.usage.usage_lib import UsageContext
from vllm.v1.core.kv_cache_utils import get_kv_cache_capacity
from vllm.v1.engine.llm_engine import LLMEngine

from kvfill.core.recording.replay.texts import Texts
from kvfill.core.vllm.own_engine import OwnEngineConnector, own_connector
from kvfill.core.vllm.own_requests import on_workers
from kvfill.errors import EngineError, KVFillError
from kvfill.log import WarningCollector
from kvfill.measure.backend import BatchShape, Run
from kvfill.measure.caveats import Caveat
from kvfill.measure.engines.caveats import Announcer
from kvfill.measure.engines.compat import logprobs_of, mend_cpu_rejection_sampler
from kvfill.measure.engines.flags import EngineFlags, cause_of
from kvfill.measure.engines.gpu_power import Gpus
from kvfill.measure.engines.graphs import Graphs
from kvfill.measure.engines.local import hooks
from kvfill.measure.engines.local.capacity import Capacity
from kvfill.measure.engines.local.core_loop import CoreLoop
from kvfill.measure.engines.local.hooks import Hook
from kvfill.measure.engines.local.step_log import StepLog
from kvfill.measure.engines.local.step_timer import StepTimer
from kvfill.measure.engines.provenance import describe_engine, describe_worker, engine_info
from kvfill.measure.engines.recipe_connector import own_transfer_config
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import Provenance
from kvfill.plugins import ReplayStrategy

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.engine import EngineCoreOutputs
    from vllm.v1.request import Request
    from vllm.v1.worker.worker_base import WorkerBase

Arguments = ParamSpec("Arguments")
Value = TypeVar("Value")
Logprobs = dict[int, float]  # of the likeliest tokens, the greedy one first
TOP_LOGPROBS = 5
GREEDY: Mapping[str, float] = {"temperature": 0}


class InProcessEngine:
    """A `Backend` that can also change its strategy, record, and call its workers."""

    def __init__(
        self,
        flags: EngineFlags,
        strategy: object,
        warnings: WarningCollector,
        on_progress: OnProgress,
    ) -> None:
        flags.args.disable_log_stats = False
        flags.args.cudagraph_metrics = True  # Each step then tells whether it ran in a graph.
        self.sampling = GREEDY  # of `run`
        self.uncached_prompt_tokens: int | None = None  # of `run`
        self._flags, self._on_progress = flags, on_progress
        self._announcer = Announcer(warnings, on_progress)
        module = OwnEngineConnector.__module__
        transfer = own_transfer_config(flags.replaced_transfer, module, strategy)
        flags.args.kv_transfer_config = KVTransferConfig(**transfer)
        # With the defaults of `vllm serve`.
        self._llm = LLMEngine.from_engine_args(flags.args, UsageContext.OPENAI_API_SERVER)
        self.loop = CoreLoop(self._llm)
        self.config: VllmConfig = self._llm.vllm_config
        self.scheduler, self.connector = self.loop.scheduler, self.loop.connector
        self.info = engine_info(
            self.config,
            flags,
            self.scheduler.max_num_scheduled_tokens,
            self.scheduler.num_spec_tokens,
        )
        self._capacity = Capacity(self.scheduler)
        self.on_workers(lambda worker: mend_cpu_rejection_sampler())
        self._workers = self.on_workers(describe_worker)
        self._gpus = Gpus(worker.uuid for worker in self._workers)
        limits = [worker.graph_limit for worker in self._workers]
        self._graphs = Graphs(limits, self.config.parallel_config, flags.graph_flag)
        self._rehearsed: set[int] = set()  # sizes of batch
        self.loop.finish_starter(self._on_progress)

    def exceeded_limit(self, shape: BatchShape) -> str | None:
        return self._capacity.exceeded_limit(shape)

    def run(
        self,
        prompts: Iterable[list[int]],
        output_len: int,
    ) -> Run:
        run, (steps, *_) = self.run_hooked(prompts, output_len, StepTimer)
        if self.config.parallel_config.pipeline_parallel_size == 1:  # A stage sees only its part.
            run.device_steps = [step._replace(time=step.time - run.sent_at) for step in steps]
        return run

    def run_hooked(
        self,
        prompts: Iterable[list[int]],
        output_len: int,
        make_hook: Callable[[], Hook[Value]],
    ) -> tuple[Run, list[Value]]:
        """Also what the hook found in each worker."""
        prompts = list(prompts)  # Making them is no part of the admission.
        self._rehearse_sampling(prompts)
        self.on_workers(hooks.attach, make_hook)
        started = perf_counter()
        requests, early_steps = self._admit(prompts, output_len)
        log, was_steady, reading = StepLog(requests), False, None
        for step in itertools.chain(early_steps, self.loop.steps()):
            log.add(perf_counter() - started, step)
            if log.is_steady != was_steady:
                was_steady = log.is_steady
                if not was_steady:  # No later step is timed, and the GPU is still under load.
                    reading = self._gpus.read()
                if make_hook is not StepTimer:  # A timed run has no call to the workers in it.
                    self.on_workers(hooks.set_steady, was_steady)
        found = self.on_workers(hooks.detach)
        run = log.to_run(self.config.parallel_config.world_size)
        run.sent_at = started
        run.leave_out_tails(map(len, prompts), self.uncached_prompt_tokens)
        run.clock_mhz, run.power_w = reading or (None, None)
        self._graphs.mark(run)
        return run, found

    def top_logprobs(self, prompts: Sequence[list[int]], output_len: int) -> list[list[Logprobs]]:
        """For each prompt and each token that it generates. Any that is not finite is left out."""
        most = self.config.model_config.max_logprobs
        count = TOP_LOGPROBS if most < 0 else min(TOP_LOGPROBS, most)
        found: dict[str, list[Logprobs]] = {
            self.loop.add(prompt, output_len, logprobs=count).request_id: [] for prompt in prompts
        }
        for step in self.loop.steps():
            for index, output in enumerate(step.outputs):
                given = logprobs_of(step, index)
                rows = zip(*given[:2], strict=True) if given else ()
                for tokens, logprobs in itertools.islice(rows, len(output.new_token_ids)):
                    pairs = zip(tokens.tolist(), logprobs.tolist(), strict=True)
                    found[output.request_id].append({t: p for t, p in pairs if math.isfinite(p)})
        return list(found.values())

    def caveats(self) -> list[Caveat]:
        of_workers = self.on_connectors(OwnEngineConnector.get_warnings)
        return self._announcer.caveats(itertools.chain(*of_workers))

    def provenance(self) -> Provenance:
        kv_cache_tokens = get_kv_cache_capacity(self.config, self.scheduler.kv_cache_config)[0]
        return describe_engine(self.config, self._flags, self.info, self._workers, kv_cache_tokens)

    def set_strategy(self, choice: object) -> None:
        self.connector.set_strategy(choice)
        self.on_connectors(OwnEngineConnector.set_strategy, choice)
        self.loop.finish_starter(self._on_progress)

    def texts(self) -> Texts | None:
        """Of the recording that the strategy now replays."""
        strategy = self.connector.strategy
        return strategy.texts() if isinstance(strategy, ReplayStrategy) else None

    def wipe_cache(self) -> None:
        self.on_connectors(OwnEngineConnector.wipe_cache)

    def on_connectors(
        self,
        method: Callable[Concatenate[OwnEngineConnector, Arguments], Value],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Value]:
        """Call each worker's connector, and return the answers by rank."""
        return self.on_workers(lambda _: method(own_connector(), *args, **kwargs))

    def on_workers(
        self,
        function: Callable[Concatenate[WorkerBase, Arguments], Value],
        *args: Arguments.args,
        **kwargs: Arguments.kwargs,
    ) -> list[Value]:
        # vLLM pickles the function with cloudpickle, but its arguments only with pickle.
        return on_workers(
            self.loop.core.model_executor, lambda worker: function(worker, *args, **kwargs)
        )

    def shutdown(self) -> None:
        self._llm.engine_core.shutdown()

    def _admit(
        self, prompts: Sequence[list[int]], output_len: int
    ) -> tuple[list[Request], list[EngineCoreOutputs]]:
        """Also the outputs of the turns that this took, none of which waits for a worker.

        Requests that are admitted in one turn pass through a pipeline together for ever, with one
        stage at work at a time. Arrivals spread over the turns, so each stage gets a share here.
        """
        stages = min(self.config.parallel_config.pipeline_parallel_size, len(prompts))
        requests, steps = {}, []
        for turn in range(stages):
            if turn:
                steps.append(self.loop.step())
            for index in range(turn, len(prompts), stages):
                prompt = prompts[index]
                requests[index] = self.loop.add(
                    prompt, output_len, self.uncached_prompt_tokens, **self.sampling
                )
        return [requests[index] for index in range(len(prompts))], steps

    def _rehearse_sampling(self, prompts: Sequence[list[int]]) -> None:
        """A sampler compiles its kernels on first use, and takes others as the batch doubles.

        So a new size of batch first runs untimed, and halves from step to step, to pass the sizes
        that its admission may. A prompt of one token leaves nothing to fill or to prefill.
        """
        if self.sampling == GREEDY or len(prompts) in self._rehearsed:
            return
        self._rehearsed.add(len(prompts))
        tokens_per_step = 1 + self.info.num_speculative_tokens
        for place, prompt in enumerate(prompts, start=1):
            steps = (len(prompts) // place).bit_length()
            self.loop.add(prompt[-1:], 1 + steps * tokens_per_step, None, **self.sampling)
        for _ in self.loop.steps():
            pass


@contextmanager
def running_engine(
    flags: EngineFlags, strategy: object, warnings: WarningCollector, on_progress: OnProgress
) -> Iterator[InProcessEngine]:
    """`warnings` are this process's, which a strategy may give before the engine starts."""
    on_progress(Progress(f"Starting vLLM with {flags.model}"))
    engine = None
    try:
        engine = InProcessEngine(flags, strategy, warnings, on_progress)
        engine.caveats()
        yield engine
    except (KVFillError, OSError):
        raise
    except Exception as error:
        failed = "failed" if engine else "failed to start"
        raise EngineError(f"the engine {failed}: {cause_of(error)}") from error
    finally:
        if engine:
            engine.shutdown()
