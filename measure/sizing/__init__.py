"""From a trace to a number of replicas. docs/sizing.md has the rules.

`calibration` measures a `replica`, and `simulation` runs a pool of them over the `traffic`.
`search` finds the fewest that meet the `slo`, and `selection` the shares that are worth `trials`.
`learning` corrects the replica by those, and `sizer` goes round until forecast and trial agree.

A replica that prefills also has a `prefill` model, its `prefill_steps` and a `prefix_cache` in the
simulation, and a `warm_cache` in its trials.
"""
