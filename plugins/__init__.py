"""The contract for strategy authors. docs/plugins.md is its tutorial and reference."""

from kvfill.errors import StrategyError
from kvfill.log import logger
from kvfill.plugins.hooks import hookimpl
from kvfill.plugins.inputs import Cache, Fidelity, Layer, Offer, Pages, Request
from kvfill.plugins.recording import Recording
from kvfill.plugins.strategy import BankStrategy, RawStrategy, Strategy, StrategyOptions

__all__ = [
    "BankStrategy",
    "Cache",
    "Fidelity",
    "Layer",
    "Offer",
    "Pages",
    "RawStrategy",
    "Recording",
    "Request",
    "Strategy",
    "StrategyError",
    "StrategyOptions",
    "hookimpl",
    "logger",
]
