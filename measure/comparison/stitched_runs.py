"""The runs of a comparison that use `real`, with the prompts that it builds for them."""

from collections.abc import Mapping, Sequence

from kvfill.measure.config import StrategyChoice
from kvfill.measure.engines.flags import EngineFlags
from kvfill.measure.engines.local.engine import InProcessEngine
from kvfill.measure.fills.choice import RealOptions, check_choice, real_options, stitching_of
from kvfill.measure.fills.starter import cached_starter
from kvfill.measure.progress import OnProgress
from kvfill.measure.workload.passages import passage_prompts


class StitchedRuns:
    def __init__(
        self,
        engine: InProcessEngine,
        flags: EngineFlags,
        wanted: Mapping[str, StrategyChoice | None],
        lengths: Sequence[int],
        on_progress: OnProgress,
    ) -> None:
        self._engine, self._flags, self._on_progress = engine, flags, on_progress
        self._lengths = lengths
        self.choices = {
            name: self._real(options)
            for name, choice in wanted.items()
            if choice and (options := real_options(choice))
        }
        self.prompts = {name: self._prompts_of(choice) for name, choice in self.choices.items()}
        self._all_choices = [choice for choice in {**wanted, **self.choices}.values() if choice]

    def shared_prompts(self) -> list[list[int]]:
        """For a comparison with no prompts of its own: those of its first run that stitches."""
        stitching = (choice for choice in self._all_choices if check_choice(choice).stitches)
        return self._prompts_of(next(stitching, None) or self._real(RealOptions()))

    def _real(self, options: RealOptions) -> StrategyChoice:
        batch = len(self._lengths)
        return stitching_of(
            cached_starter(self._engine, self._flags, options, batch, self._on_progress)
        )

    def _prompts_of(self, choice: StrategyChoice) -> list[list[int]]:
        chosen = check_choice(choice)
        assert chosen.recording
        assert chosen.stitched_bank_mib is not None
        seed = [self._engine.info.seed % (1 << 64)]
        return passage_prompts(chosen.recording, self._lengths, seed, chosen.stitched_bank_mib)
