"""What a server's /metrics says of its engines."""

import itertools
from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

# The rest is mostly histograms, which would take longer to parse than a run takes.
WANTED = (
    *("cache_config_info", "generation_tokens_total", "inter_token_latency_seconds_count"),
    *("kv_cache_usage_perc", "kvfill_", "num_preemptions_total", "num_requests_running"),
    *("num_requests_waiting{", "prompt_tokens_by_source_total", "request_success_total"),
    *("spec_decode_num_", "inter_token_latency_seconds_sum"),
)
# Two servers under an even load can agree in their counts, but not in their times.
COUNTERS = ("generation_tokens", "inter_token_latency_seconds_sum")


class MetricSample(NamedTuple):
    front_end: int
    name: str  # without `vllm:` and `_total`
    labels: dict[str, str]
    value: float


def _samples_of(text: bytes, front_end: int) -> list[MetricSample]:
    starts = tuple(f"vllm:{name}" for name in WANTED)
    lines = [line for line in text.decode(errors="replace").split("\n") if line.startswith(starts)]
    try:
        return [
            MetricSample(
                front_end,
                name.removeprefix("vllm:").removesuffix("_total"),
                labels | {"engine": f"{front_end}/{labels.get('engine')}"},
                value,
            )
            for family in text_string_to_metric_families("\n".join(lines))
            for name, labels, value, *_ in family.samples
        ]
    except ValueError:
        return []


class Metrics:
    """Of each front end together. It is false unless all are vLLM's, as a router's own are not."""

    def __init__(self, *texts: bytes) -> None:
        found = [_samples_of(text, front_end) for front_end, text in enumerate(texts)]
        self._samples = list(itertools.chain(*found)) if all(found) else []

    def __bool__(self) -> bool:
        return self.has("generation_tokens")

    def of_front_end(self, index: int) -> "Metrics":
        return _with([sample for sample in self._samples if sample.front_end == index])

    def follows(self, earlier: "Metrics") -> bool:
        risen = self.since(earlier)
        return all(rise >= 0 for name in COUNTERS for rise in risen.by("engine", name).values())

    def has(self, name: str) -> bool:
        return any(sample.name == name for sample in self._samples)

    def total(self, name: str) -> float:
        return sum(sample.value for sample in self._samples if sample.name == name)

    def by(self, label: str, name: str) -> dict[str, float]:
        sums: dict[str, float] = defaultdict(float)
        for sample in self._samples:
            if sample.name == name:
                sums[sample.labels.get(label, "")] += sample.value
        return sums

    def since(self, earlier: "Metrics") -> "Metrics":
        """How far each counter has risen."""
        return _with([*self._samples, *(s._replace(value=-s.value) for s in earlier._samples)])

    @property
    def num_speculative_tokens(self) -> int:
        return len(self.by("position", "spec_decode_num_accepted_tokens_per_pos"))

    @property
    def num_ranks(self) -> int:
        return max(1, len(self.by("engine", "generation_tokens")))

    @property
    def num_requests(self) -> int:
        return int(self.total("num_requests_running") + self.total("num_requests_waiting"))

    @property
    def cache_config(self) -> dict[str, str]:
        return next((s.labels for s in self._samples if s.name == "cache_config_info"), {})


def _with(samples: list[MetricSample]) -> Metrics:
    metrics = Metrics()
    metrics._samples = samples
    return metrics
