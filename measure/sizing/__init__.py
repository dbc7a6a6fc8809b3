"""From a trace to a number of replicas. docs/sizing.md has the rules.

`calibration` measures a `replica`, and `simulation` runs a pool of them over the `traffic`.
`search` finds the fewest that meet the `slo`, and `selection` the shares that are worth `trials`.
`learning` corrects the replica by those, and `sizer` goes round until forecast and trial agree.
"""
