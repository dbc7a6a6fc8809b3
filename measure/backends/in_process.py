"""A vLLM engine in this process, with the offline connector, driven one step at a time."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from vllm import SamplingParams
from vllm.inputs import tokens_input
from vllm.sampling_params import RequestOutputKind
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.llm_engine import LLMEngine
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.request import Request

from kvfill.cli.console import Screen
from kvfill.core.vllm.offline import OfflineConnector, call_connector, offline_transfer_config
from kvfill.errors import KVFillError
from kvfill.measure.backends.engine_args import EngineFlags, cause_of

Result = TypeVar("Result")
# Steps in a row with requests waiting and none running, after which none ever will.
STALLED_STEPS = 100


class Tally(StatLoggerBase):
    """Adds up what vLLM reports of each step."""

    def __init__(self, counts: Counter[str], vllm_config: Any, engine_index: int = 0) -> None:
        self._counts = counts

    def record(self, scheduler_stats: Any, iteration_stats: Any, *args: Any, **kwargs: Any) -> None:
        self._counts.update(scheduler_stats.kv_connector_stats or {})
        if speculation := scheduler_stats.spec_decoding_stats:
            self._counts["drafted"] += speculation.num_draft_tokens
            self._counts["accepted"] += speculation.num_accepted_tokens

    def log_engine_initialized(self) -> None:
        """Nothing to log."""


class Engine:
    def __init__(self, flags: EngineFlags, strategy: object) -> None:
        args = flags.args
        args.disable_log_stats = False
        args.kv_transfer_config = offline_transfer_config(strategy)
        self.counts: Counter[str] = Counter()
        self._llm = LLMEngine.from_engine_args(
            args,
            UsageContext.OPENAI_API_SERVER,  # the defaults of `vllm serve`
            stat_loggers=[partial(Tally, self.counts)],
        )
        self.config = self._llm.vllm_config
        self._scheduler = self._llm.engine_core.engine_core.scheduler
        self.connector = self._scheduler.connector
        self._serial = itertools.count()
        self._in_flight: list[Any] = []

    @property
    def max_length(self) -> int:
        return int(self.config.model_config.max_model_len)

    @property
    def speculative_tokens(self) -> int:
        return int(self._scheduler.num_spec_tokens)

    @property
    def preemptions(self) -> int:
        """Of the requests that `generate` last started."""
        return sum(request.num_preemptions for request in self._in_flight)

    def generate(
        self, prompts: Sequence[list[int]], max_tokens: int, **sampling: Any
    ) -> Iterator[list[tuple[int, Any]]]:
        """Decode greedily, and yield each step's new output with the index of its prompt."""
        self.counts.clear()
        index_of = {}
        for index, prompt in enumerate(prompts):
            name = str(next(self._serial))
            index_of[name] = index
            params = SamplingParams(
                max_tokens=min(max_tokens, self.max_length - len(prompt)),
                temperature=0,
                ignore_eos=True,
                detokenize=False,
                output_kind=RequestOutputKind.DELTA,
                **sampling,
            )
            # With a salt of its own, no request reads another's blocks from the prefix cache.
            self._llm.add_request(name, tokens_input(prompt, cache_salt=name), params)
        self._in_flight = list(self._scheduler.requests.values())
        stalled = 0
        while self._llm.has_unfinished_requests():
            outputs = self._llm.step()
            stalled = 0 if outputs or self._scheduler.running else stalled + 1
            if stalled > STALLED_STEPS:
                raise KVFillError("the engine cannot admit a request: the KV cache is too small")
            yield [(index_of[output.request_id], output) for output in outputs]

    def largest_batch(self, length: int) -> tuple[int, str]:
        """How many requests can decode together up to `length` tokens, and what limits that."""
        scheduling = self.config.scheduler_config
        per_step = 1 + self.speculative_tokens
        limits = {
            "the KV cache": self._requests_that_fit(length),
            "--max-num-seqs": scheduling.max_num_seqs,
            "--max-num-batched-tokens": self._scheduler.max_num_scheduled_tokens // per_step,
        }
        limit = min(limits, key=limits.__getitem__)
        return limits[limit], limit

    def use(self, strategy: object) -> None:
        self.connector.set_strategy(strategy)
        self.on_connectors(OfflineConnector.set_strategy, strategy)

    def on_connectors(self, method: Callable[..., Result], *args: Any) -> list[Result]:
        """Call each worker's connector, and return the answers by rank."""
        call = partial(call_connector, call=lambda connector: method(connector, *args))
        return [reply.result() for reply in self.on_workers(call)]

    def on_workers(self, function: Callable[..., Result], *args: Any) -> list[Result]:
        return list(self._llm.collective_rpc(function, args=args))

    def shutdown(self) -> None:
        self._llm.engine_core.shutdown()

    def _requests_that_fit(self, length: int) -> int:
        """Asks vLLM's allocator, since each kind of group has a rule of its own."""
        manager = self._scheduler.kv_cache_manager
        free = manager.block_pool.get_num_free_blocks()
        most = 0
        # A sliding window takes one more block at some lengths than at their neighbours.
        for tokens in {length, max(2, length - 1)}:
            trial = Request("kvfill-trial", [0] * tokens, SamplingParams(max_tokens=1), None)
            blocks = manager.allocate_slots(
                trial,
                1,
                num_external_computed_tokens=tokens - 1,
                num_lookahead_tokens=self.speculative_tokens,
                delay_cache_blocks=True,
            )
            if blocks is None:
                return 0
            most = max(most, free - manager.block_pool.get_num_free_blocks())
            manager.free(trial)
        return int(free // most)


@contextmanager
def running_engine(flags: EngineFlags, strategy: object, screen: Screen) -> Iterator[Engine]:
    screen.say(f"Starting vLLM with {flags.args.model}")
    engine = None
    try:
        engine = Engine(flags, strategy)
        screen.relay_warnings()
        yield engine
    except (KVFillError, OSError):
        raise
    except Exception as error:
        cause = screen.first_logged_error() or cause_of(error)
        failed = "failed" if engine else "failed to start"
        raise KVFillError(f"the engine {failed}: {cause} (--verbose shows its log)") from error
    finally:
        if engine:
            engine.shutdown()
