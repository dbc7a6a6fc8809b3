"""What a server's /metrics says of its engines."""

from collections import defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

# The rest is mostly histograms, which would take longer to parse than a run takes.
WANTED = (
    *("cache_config_info", "generation_tokens_total", "inter_token_latency_seconds_count"),
    *("kv_cache_usage_perc", "kvfill_", "num_preemptions_total", "num_requests_running"),
    *("num_requests_waiting{", "prompt_tokens_by_source_total", "request_success_total"),
    "spec_decode_num_",
)


class Sample(NamedTuple):
    name: str  # without `vllm:` and `_total`
    labels: dict[str, str]
    value: float


class Metrics:
    """It is false if they are not vLLM's, as a router's own are not."""

    def __init__(self, text: bytes = b"") -> None:
        starts = tuple(f"vllm:{name}" for name in WANTED)
        lines = [
            line for line in text.decode(errors="replace").split("\n") if line.startswith(starts)
        ]
        try:
            self._samples = [
                Sample(name.removeprefix("vllm:").removesuffix("_total"), labels, value)
                for family in text_string_to_metric_families("\n".join(lines))
                for name, labels, value, *_ in family.samples
            ]
        except ValueError:
            self._samples = []

    def __bool__(self) -> bool:
        return self.has("generation_tokens")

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
        difference = Metrics()
        difference._samples = self._samples + [
            sample._replace(value=-sample.value) for sample in earlier._samples
        ]
        return difference

    @property
    def num_ranks(self) -> int:
        return max(1, len(self.by("engine", "generation_tokens")))

    @property
    def num_requests(self) -> int:
        return int(self.total("num_requests_running") + self.total("num_requests_waiting"))

    @property
    def cache_config(self) -> dict[str, str]:
        return next((s.labels for s in self._samples if s.name == "cache_config_info"), {})
