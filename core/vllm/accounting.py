"""What the scheduler tells of each request: its receipt, the counters and the warnings."""

from dataclasses import dataclass

from kvfill.core.vllm.metrics import FillStats
from kvfill.core.vllm.reasons import REASONS
from kvfill.log import FOR_SERVERS, logger
from kvfill.plugins import Fidelity


@dataclass
class Receipt:
    """What a response says of its request. docs/serving.md has the fields."""

    strategy: str
    tokens_filled: int = 0
    fidelity: Fidelity | None = None
    tokens_computed: int = 0
    refills: int = 0
    recomputes: int = 0
    not_filled: str | None = None
    uncached_prompt_tokens: int = 1
    error: str | None = None


@dataclass(frozen=True)
class Admission:
    """How the scheduler let a request in, for the first time or after a preemption."""

    resumed: bool
    num_offered_tokens: int
    num_external_tokens: int  # those of the offer that vLLM took
    num_uncached_tokens: int  # all that neither the prefix cache holds nor the step decodes
    fidelity: Fidelity
    decline_reason: str | None

    @property
    def num_prefill_tokens(self) -> int:
        # An offer that was dropped lost to the prefix cache or to another connector.
        if self.num_offered_tokens and not self.num_external_tokens:
            return 0
        return self.num_uncached_tokens - self.num_external_tokens


class Accounting:
    """Keeps receipts and counters equal, by changing both in one place."""

    def __init__(self) -> None:
        self.stats = FillStats()
        self._warned: set[str] = set()

    def count(self, receipt: Receipt, admission: Admission) -> None:
        filled, prefilled = admission.num_external_tokens, admission.num_prefill_tokens
        receipt.tokens_filled += filled
        receipt.tokens_computed += prefilled
        self.stats.add("tokens_filled", filled)
        self.stats.add("tokens_computed", prefilled)
        if filled and receipt.fidelity in (None, "exact"):
            receipt.fidelity = admission.fidelity

        if admission.resumed and filled:
            receipt.refills += 1
            self.stats.add("refills")
        elif admission.resumed and prefilled:
            receipt.recomputes += 1
            self.stats.add("recomputes")
        elif filled:
            self.stats.add(f"requests_filled:{receipt.fidelity}")
            if prefilled >= receipt.uncached_prompt_tokens:
                self.warn_once(
                    "a request is filled only in part, and the rest gets a real prefill. Later "
                    "ones are only counted, in tokens_computed."
                )
        elif not admission.resumed:
            self._count_not_filled(receipt, admission)

    def warn_once(self, message: str, topic: str | None = None, for_servers: bool = False) -> None:
        if (topic or message) not in self._warned:
            self._warned.add(topic or message)
            logger.warning("%s", message, extra=FOR_SERVERS if for_servers else None)

    def _count_not_filled(self, receipt: Receipt, admission: Admission) -> None:
        if admission.num_prefill_tokens:
            reason = admission.decline_reason or "not_offered"
        else:
            reason = "supplied_elsewhere" if admission.num_offered_tokens else "nothing_to_fill"
        receipt.not_filled = reason
        self.stats.add(f"requests_not_filled:{reason}")
        if why := REASONS[reason]:
            self.warn_once(
                f"a request runs a real prefill, because {why}. Later ones are only "
                f"counted, as {reason}.",
                for_servers=True,
            )
