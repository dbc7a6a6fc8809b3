"""A deployment that kvfill starts: an engine in this process, or `vllm serve` on loopback."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from kvfill.core.vllm.features import HYBRID_PREFIXES, REAL_KV, REPLAY
from kvfill.core.vllm.realism import why_values_matter
from kvfill.core.vllm.requirement import Feature, require
from kvfill.log import WarningCollector
from kvfill.measure.config import DeploymentConfig
from kvfill.measure.deployments.opened import Opened
from kvfill.measure.engines import features
from kvfill.measure.engines.flags import EVEN_ROUTING, ROUTING_VARIABLE
from kvfill.measure.engines.job_flags import engine_flags_of, strategy_in
from kvfill.measure.engines.tokenizer import whole_prompts
from kvfill.measure.fills.caveats import FillKind
from kvfill.measure.fills.choice import fill_of, for_batch
from kvfill.measure.fills.fill import Fill
from kvfill.measure.inputs.contents import Prompt
from kvfill.measure.progress import OnProgress, Progress
from kvfill.measure.results.models import Provenance, Sampling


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
        choice = config.strategy
        fill_of(choice)  # A mistake in it shows before vLLM is imported, which takes seconds.
        self.flags = engine_flags_of(config, on_progress, for_traffic)
        self.flags.set_sweep_defaults(keeps_prefix_caching=for_traffic)
        if "strategy" not in config.model_fields_set:
            choice = strategy_in(self.flags, on_progress) or choice
        self._fill = fill_of(choice, self.flags.traits)
        why = why_values_matter(
            self.flags.model_config, speculates=False
        )  # Points speak of drafts.
        if why and self._fill.is_synthetic and not self.flags.has_dummy_weights:
            FillKind.SYNTHETIC_FILL.warn(why=why, remedy="Use --strategy real.")
        if self.flags.force_even_routing():
            notice = (
                "With dummy weights, vLLM is asked to route tokens to the experts evenly, by "
                f"{ROUTING_VARIABLE}={EVEN_ROUTING}. An empty value turns that off."
            )
            on_progress(Progress(notice))
        self._is_served = for_traffic or self.flags.args.data_parallel_size > 1
        require(*self._features(explains))

    def _features(self, explains: bool) -> Iterator[Feature]:
        flags = self.flags
        yield features.SERVER if self._is_served else features.IN_PROCESS
        if flags.model_config.is_hybrid and flags.args.enable_prefix_caching is not False:
            yield HYBRID_PREFIXES
        if self._fill.texts or self._fill.stitches:
            yield REPLAY if self._fill.texts else REAL_KV
        if explains and not self._is_served:
            yield features.EXPLAIN
            if flags.model_config.is_moe:
                yield features.EXPERT_COUNTS

    def tokenize(self, entries: Sequence[Prompt]) -> Iterator[list[int]]:
        return whole_prompts(self.flags, entries)

    def open(self, largest_batch: int) -> AbstractContextManager[Opened]:
        fill = for_batch(self._fill, largest_batch)
        return self._served(fill, largest_batch) if self._is_served else self._in_process(fill)

    @contextmanager
    def _in_process(self, fill: Fill) -> Iterator[Opened]:
        from kvfill.measure.engines.local.engine import running_engine

        with running_engine(self.flags, fill.choice, self._warnings, self._on_progress) as engine:
            engine.sampling = self.flags.sampling(self._config.sampling_overrides())
            fill = replace(fill, texts=engine.texts())
            yield Opened(engine, fill, self._with_sampling(engine.provenance()))

    @contextmanager
    def _served(self, fill: Fill, largest_batch: int) -> Iterator[Opened]:
        from kvfill.measure.engines.http.launch import launched_server

        with launched_server(
            self.flags, fill.choice, self._config, largest_batch, self._warnings, self._on_progress
        ) as server:
            fill = replace(fill, texts=fill.texts or server.probe.texts)
            yield Opened(server, fill, self._with_sampling(server.provenance))

    def _with_sampling(self, provenance: Provenance) -> Provenance:
        sampling = Sampling.model_validate(self.flags.sampling(self._config.sampling_overrides()))
        return provenance.model_copy(update={"sampling": sampling})
