"""kvfill's counters, in vLLM's log line and at /metrics."""

from dataclasses import dataclass
from typing import Any, get_args

from prometheus_client import Counter
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from kvfill.core.vllm.reasons import REASONS
from kvfill.plugins import Fidelity

# Each counter's help text, its label, and the label's values. In stats the two are one key,
# `counter:value`.
COUNTERS: dict[str, tuple[str, str | None, tuple[str, ...]]] = {
    "requests_filled": ("Requests whose prompt was filled.", "fidelity", get_args(Fidelity)),
    "requests_not_filled": ("Requests whose prompt was not filled.", "reason", tuple(REASONS)),
    "tokens_filled": ("Tokens filled, refills included.", None, ()),
    "tokens_computed": ("Tokens left to the engine, beyond each request's last.", None, ()),
    "refills": ("Preempted requests that were filled again.", None, ()),
    "recomputes": ("Preempted requests that were left to the engine.", None, ()),
    "bytes_written": ("Bytes written, summed over workers.", None, ()),
    "fill_seconds": ("Time spent filling, summed over workers.", None, ()),
}


@dataclass
class FillStats(KVConnectorStats):
    def add(self, key: str, amount: float = 1) -> None:
        if amount:
            self.data[key] = self.data.get(key, 0) + amount

    def take(self) -> "FillStats | None":
        """What has been counted since the last call."""
        if self.is_empty():
            return None
        taken = FillStats()
        taken.aggregate(self)
        self.reset()
        return taken

    def reset(self) -> None:
        self.data.clear()

    def aggregate(self, other: Any) -> "FillStats":
        for key, amount in other.data.items():
            self.add(key, amount)
        return self

    def reduce(self) -> dict[str, int | float]:
        return {key: round(amount, 6) for key, amount in sorted(self.data.items())}

    def is_empty(self) -> bool:
        return not self.data


class FillPromMetrics(KVConnectorPromMetrics):
    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._series: dict[tuple[int, str], Counter] = {}
        for name, (text, label, values) in COUNTERS.items():
            counter = self._counter_cls(
                name=f"vllm:kvfill_{name}",
                documentation=text,
                labelnames=[*self._labelnames, *([label] if label else [])],
            )
            for engine, labels in self.per_engine_labelvalues.items():
                if not label:
                    self._series[engine, name] = counter.labels(*labels)
                for value in values:
                    self._series[engine, f"{name}:{value}"] = counter.labels(*labels, value)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, amount in transfer_stats_data.items():
            self._series[engine_idx, key].inc(amount)
