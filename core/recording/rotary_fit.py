"""Finds the rotary rule that a layer's cached keys follow.

In a prompt of one repeated token, every position has the same hidden state, in every layer:
attention over equal values gives that value, whatever its scores. So that prompt's keys differ
only by their position, and the right rule turns each of them into the later ones.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch

from kvfill.core.recording.manifest import RankLayers, StoredLayer
from kvfill.core.recording.reader import MappedPages
from kvfill.core.recording.rotary import RotaryLayers, RotaryRule

NO_POSITION = RotaryRule(frequencies=[])
PROBE_TOKENS = 160
# A compressed cache has one slot for many tokens.
PROBE_SLOTS = 6
# The share of the keys' energy that a right rule may leave unexplained. Four-bit keys leave 0.02,
# and recurrent layers below and learned attention sinks make hidden states drift a little.
TOLERANCE = 0.06


def probe_length(ranks: Sequence[RankLayers]) -> int:
    layers = (layer for rank in ranks for layer in rank.values())
    slots = [PROBE_SLOTS * layer.tokens_per_slot for layer in layers if layer.has_movable_tokens]
    return max([PROBE_TOKENS, *slots]) + 1


def frequencies_of(table: torch.Tensor) -> list[float] | None:
    """From a row of cosines and then sines for each position. None if it is not a rotation.

    The table may be in bfloat16, so the estimate is refined at ever later positions.
    """
    if table.ndim != 2 or len(table) < 2 or table.shape[1] % 2:
        return None
    positions = [1 << power for power in range((len(table) - 1).bit_length())] + [len(table) - 1]
    cosines, sines = table[positions].cpu().double().chunk(2, dim=1)
    frequencies = torch.zeros_like(cosines[0])
    for position, angles in zip(positions, torch.atan2(sines, cosines), strict=True):
        error = (angles - frequencies * position + torch.pi) % (2 * torch.pi) - torch.pi
        if position > 1 and not bool((error.abs() < 0.5).all()):
            return None
        frequencies += error / position
    return list(frequencies.tolist()) if bool(frequencies.isfinite().all()) else None


def fit_rules(
    probes: Sequence[MappedPages],
    ranks: Sequence[RankLayers],
    probe_tokens: int,
    spectra: Sequence[list[float]],
) -> list[RotaryLayers]:
    """`spectra` are the frequencies of the model's rotary modules. Unfit layers are left out."""
    rules: dict[str, RotaryRule | None] = {}
    for probe, layers in zip(probes, ranks, strict=True):
        for name, layer in layers.items():
            if name not in rules and layer.has_movable_tokens and layer.stored_in_rank is None:
                keys = _steady_keys(layer, probe.pages(name), probe_tokens)
                rule = best_rule(keys, layer.tokens_per_slot, spectra)
                rules[name] = rule if rule and layer.can_follow(rule) else None
    return _grouped(rules)


def best_rule(
    keys: torch.Tensor, tokens_per_slot: int, spectra: Sequence[list[float]]
) -> RotaryRule | None:
    """For one token's keys at consecutive slots, as `[heads, slots, channels]`."""
    if keys.shape[1] < 3 or not bool(keys.isfinite().all() and keys.any()):
        return None
    rules = [NO_POSITION, *_candidates(spectra, keys.shape[2])]
    errors = [_unexplained(keys, tokens_per_slot, rule) for rule in rules]
    return rules[errors.index(min(errors))] if min(errors) <= TOLERANCE else None


def _steady_keys(layer: StoredLayer, pages: torch.Tensor, tokens: int) -> torch.Tensor:
    """Without the first quarter, where convolutions and recurrent states are still settling."""
    first_stored = layer.stored_pages(tokens).start * layer.shape[0]
    first_token = max((tokens - 1) // 4, tokens - 1 - (layer.final_window or tokens))
    start, stop = -(-first_token // layer.tokens_per_slot), (tokens - 1) // layer.tokens_per_slot
    values = layer.codec.decode(layer.records(pages))
    return values[:, start - first_stored : stop - first_stored, : layer.key_channels]


def _candidates(spectra: Sequence[list[float]], key_channels: int) -> Iterator[RotaryRule]:
    """Rotary channels lead the key, or end it as MLA's do."""
    for frequencies in spectra:
        if (spare := key_channels - 2 * len(frequencies)) >= 0:
            for first in sorted({0, spare}):
                yield RotaryRule(frequencies=frequencies, first_channel=first, pairing="halves")
                yield RotaryRule(frequencies=frequencies, first_channel=first, pairing="neighbours")


def _unexplained(keys: torch.Tensor, tokens_per_slot: int, rule: RotaryRule) -> float:
    """Over a short distance and two long ones, as slow pairs hardly turn in a few tokens."""
    slots = keys.shape[1]
    # A few large channels, which often hold no position, must not hide what the others do.
    energy = keys.square().mean(1, keepdim=True)
    energy += energy.mean()
    errors = []
    for distance in {1, slots // 2, slots * 3 // 4}:
        moved = keys[:, :-distance].clone()
        if rule.frequencies:
            turns = rule.turns(torch.tensor([distance * tokens_per_slot]))
            rule.rotate_(moved[..., rule.channels], turns)
        errors.append(float(((moved - keys[:, distance:]).square() / energy).mean()))
    return sum(errors) / len(errors)


def _grouped(rules: Mapping[str, RotaryRule | None]) -> list[RotaryLayers]:
    by_rule: dict[str, RotaryLayers] = {}
    for name, rule in rules.items():
        if rule is not None:
            empty = RotaryLayers(**rule.model_dump(), layers=[])
            by_rule.setdefault(rule.model_dump_json(), empty).layers.append(name)
    return list(by_rule.values())


def merged(of_ranks: Sequence[Sequence[RotaryLayers]]) -> list[RotaryLayers]:
    """Each layer gets the rule of the first rank that found one."""
    rules: dict[str, RotaryRule | None] = {}
    for found in (each for of_rank in of_ranks for each in of_rank):
        for name in found.layers:
            rules.setdefault(name, RotaryRule(**found.model_dump(exclude={"layers"})))
    return _grouped(rules)


def probe_prompt(ranks: Sequence[RankLayers], vocab_size: int, max_model_len: int) -> list[int]:
    """Of an ordinary token: those at either end of a vocabulary are special, or never trained."""
    return [vocab_size // 8] * min(probe_length(ranks), max_model_len)
