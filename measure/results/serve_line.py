"""The `vllm serve` command that runs what a result measured, without the connector."""

import re
import shlex
from collections.abc import Iterable, Mapping

from kvfill.measure.results.models import BenchProvenance, BenchResult, Provenance
from kvfill.measure.sizing.result import SizeResult


def serve_line(provenance: Provenance) -> str:
    """It spells out the defaults in which a measurement differs from a server."""
    flags = provenance.engine_flags
    words = ["vllm serve", shlex.quote(provenance.model), flags]
    if not re.search(r"--max[-_]model[-_]len", flags):
        words.append("--max-model-len auto")
    if isinstance(provenance, BenchProvenance) and not re.search(r"prefix[-_]caching", flags):
        words.append("--no-enable-prefix-caching")
    return " ".join(filter(None, words))


def serve_lines(
    winners: Iterable[str], results: Mapping[str, BenchResult | SizeResult]
) -> dict[str, str]:
    """By name. A server that was measured through its URL does not tell its flags."""
    provenances = {name: results[name].provenance for name in winners}
    return {name: serve_line(each) for name, each in provenances.items() if not each.url}
