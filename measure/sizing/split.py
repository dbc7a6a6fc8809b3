"""Makes one deployment of a prefill pool and a decode pool."""

from collections.abc import Mapping

from kvfill.measure.caveats import Caveat
from kvfill.measure.sizing.answer import with_costs
from kvfill.measure.sizing.result import PoolRole, SizeResult


def split_of(pools: Mapping[PoolRole, SizeResult]) -> SizeResult:
    """While the first is being sized, it is the only one."""
    prefill, last = pools["prefill"], pools.get("decode") or pools["prefill"]
    shared = {"role": "split", "max_ttft_ms": prefill.provenance.max_ttft_ms}
    result = SizeResult(
        complete=len(pools) == 2 and all(pool.complete for pool in pools.values()),
        pools=dict(pools),
        trials=[trial for pool in pools.values() for trial in pool.trials],
        traffic=last.traffic,
        provenance=last.provenance.model_copy(update=shared),
    ).with_caveats(_caveats_of(pools))
    if not (result.complete and prefill.replicas and last.replicas):
        return result
    figures = {
        "replicas": prefill.replicas + last.replicas,
        "devices": prefill.devices and last.devices and prefill.devices + last.devices,
        "prefill_per_decode": prefill.replicas / last.replicas,
        "headroom": min(pool.headroom or 1 for pool in pools.values()),
        **prefill.model_dump(include={"timed_first_tokens", "prefix_hit_rate"}),
        "ttft_ms": prefill.ttft_ms,
    }
    is_priced = prefill.cost_per_hour and last.cost_per_hour
    an_hour = sum(pool.cost_per_hour or 0 for pool in pools.values()) if is_priced else None
    return with_costs(result.model_copy(update=figures), an_hour)


def _caveats_of(pools: Mapping[PoolRole, SizeResult]) -> list[Caveat]:
    """One that only one pool has says which, since each numbers its trials from 1."""
    found = {}
    for role, pool in pools.items():
        for caveat in pool.caveats:
            is_shared = all(caveat in other.caveats for other in pools.values())
            text = caveat.message if is_shared else f"The {role} pool: {caveat.message}"
            found[text] = caveat.model_copy(update={"message": text})
    return list(found.values())
