"""The contract for strategy authors. docs/plugins.md is its tutorial and reference."""

from kvfill.errors import StrategyError
from kvfill.log import logger
from kvfill.plugins.hooks import hookimpl
from kvfill.plugins.inputs import Cache, Fidelity, Layer, Offer, Pages, Request
from kvfill.plugins.recording import Recording
from kvfill.plugins.replay import Exact, ReplayStrategy, Stitched, Tiled
from kvfill.plugins.strategy import (
    BankStrategy,
    RawStrategy,
    SeededPicks,
    Strategy,
    StrategyOptions,
)

__all__ = [
    "BankStrategy",
    "Cache",
    "Exact",
    "Fidelity",
    "Layer",
    "Offer",
    "Pages",
    "RawStrategy",
    "Recording",
    "ReplayStrategy",
    "Request",
    "SeededPicks",
    "Stitched",
    "Strategy",
    "StrategyError",
    "StrategyOptions",
    "Tiled",
    "hookimpl",
    "logger",
]
