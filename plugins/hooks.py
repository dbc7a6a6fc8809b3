"""The one hook. It only registers classes; behaviour lives on them."""

from collections.abc import Iterable

import pluggy

from kvfill.plugins.strategy import Strategy

PROJECT = "kvfill"
hookspec = pluggy.HookspecMarker(PROJECT)
hookimpl = pluggy.HookimplMarker(PROJECT)


@hookspec
def kvfill_strategies() -> Iterable[type[Strategy]]:
    """Return the strategy classes that this plugin provides."""
    return ()
