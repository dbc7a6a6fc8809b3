"""A deployment that kvfill starts: an engine in this process, or `vllm serve` on loopback."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

from kvfill.core.vllm.features import HYBRID_PREFIXES, REPLAY
from kvfill.core.vllm.requirement import Feature, require
from kvfill.log import WarningCollector
from kvfill.measure.config import DeploymentConfig, EngineConfig
from kvfill.measure.deployments.opened import Opened
from kvfill.measure.engines import features
from kvfill.measure.engines.flags import EVEN_ROUTING, ROUTING_VARIABLE
from kvfill.measure.engines.job_flags import engine_flags_of, strategy_in
from kvfill.measure.engines.tokenizer import whole_prompts
from kvfill.measure.fills.auto import ReplicaConfig, fill_for, starter_for_server, why_no_real_kv
from kvfill.measure.fills.choice import Real, RealOptions, parse_choice, stitching_of
from kvfill.measure.fills.fill import Fill
from kvfill.measure.inputs.contents import Prompt
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import Provenance, Sampling
from kvfill.plugins.discovery import PREFILL


class OwnEngine:
    """With `for_traffic`, it is always a server, and caches prefixes as `vllm serve` would."""

    def __init__(
        self,
        config: DeploymentConfig,
        on_progress: OnProgress,
        for_traffic: bool = False,
        explains: bool = False,
    ) -> None:
        self._config, self._on_progress = config, on_progress
        self._warnings = WarningCollector()
        self._wanted = parse_choice(config.strategy)
        self.flags = engine_flags_of(config, on_progress, for_traffic)
        self.flags.set_sweep_defaults(keeps_prefix_caching=for_traffic)
        is_chosen = "strategy" in config.model_fields_set
        if not is_chosen and (choice := strategy_in(self.flags, on_progress)) is not None:
            self._wanted = parse_choice(choice)
        if self.flags.force_even_routing():
            notice = (
                "With dummy weights, vLLM is asked to route tokens to the experts evenly, by "
                f"{ROUTING_VARIABLE}={EVEN_ROUTING}. An empty value turns that off."
            )
            on_progress(Progress(notice))
        self._is_served = for_traffic or self.flags.args.data_parallel_size > 1
        require(*self._features(explains))

    def _features(self, explains: bool) -> Iterator[Feature]:
        flags, wanted = self.flags, self._wanted
        yield features.SERVER if self._is_served else features.IN_PROCESS
        if flags.model_config.is_hybrid and flags.args.enable_prefix_caching is not False:
            yield HYBRID_PREFIXES
        if isinstance(wanted, Fill) and wanted.recording:
            yield REPLAY
        if isinstance(wanted, Real) and not why_no_real_kv(wanted, flags):
            yield features.REAL_KV
        if explains and not self._is_served:
            yield features.EXPLAIN
            if flags.model_config.is_moe:
                yield features.EXPERT_COUNTS

    def tokenize(self, entries: Sequence[Prompt]) -> Iterator[list[int]]:
        return whole_prompts(self.flags, entries)

    def open(self, largest_batch: int) -> AbstractContextManager[Opened]:
        return (self._served if self._is_served else self._in_process)(largest_batch)

    @contextmanager
    def _in_process(self, largest_batch: int) -> Iterator[Opened]:
        from kvfill.measure.engines.local.engine import running_engine
        from kvfill.measure.fills.starter import cached_starter

        flags, wanted, on_progress = self.flags, self._wanted, self._on_progress
        at_start = PREFILL if isinstance(wanted, Real) else wanted.choice
        with running_engine(flags, at_start, self._warnings, on_progress) as engine:

            def make_starter(options: RealOptions) -> Path:
                folder = cached_starter(engine, flags, options, largest_batch, on_progress)
                engine.set_strategy(stitching_of(folder))  # which may refuse it
                return folder

            fill = fill_for(wanted, flags, make_starter)
            if fill is not wanted:
                engine.set_strategy(fill.choice)
            # Only now, since a starter's prefills must be greedy.
            engine.sampling = flags.sampling(self._config.sampling_overrides())
            yield Opened(engine, fill, self._with_sampling(engine.provenance()))

    @contextmanager
    def _served(self, largest_batch: int) -> Iterator[Opened]:
        from kvfill.measure.engines.http.launch import launched_server

        config, flags, on_progress = self._config, self.flags, self._on_progress

        def make_starter(options: RealOptions) -> Path:
            engine = config.model_dump(include=set(EngineConfig.model_fields))
            replica = ReplicaConfig(**engine, options=options, largest_batch=largest_batch)
            is_spread = flags.model_config.is_moe and flags.num_ranks > 1
            return starter_for_server(replica, is_spread, on_progress)

        fill = fill_for(self._wanted, flags, make_starter)
        with launched_server(
            flags, fill.choice, config, largest_batch, self._warnings, on_progress
        ) as server:
            yield Opened(server, fill, self._with_sampling(server.provenance))

    def _with_sampling(self, provenance: Provenance) -> Provenance:
        sampling = Sampling.model_validate(self.flags.sampling(self._config.sampling_overrides()))
        return provenance.model_copy(update={"sampling": sampling})
