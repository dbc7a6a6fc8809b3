"""Finds the installed strategies, so that one bad plugin cannot break the others."""

import functools
import importlib
from collections import defaultdict
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points

import pluggy

from kvfill.errors import StrategyError
from kvfill.plugins import hooks
from kvfill.plugins.strategy import Strategy, StrategyOptions

# A real prefill, the engine's own real KV, and the choice by the model.
RESERVED_NAMES = PREFILL, REAL, AUTO = "prefill", "real", "auto"


@dataclass(frozen=True)
class Installed:
    strategy: type[Strategy]
    package: str


@dataclass(frozen=True)
class Registry:
    usable: dict[str, Installed]
    clashes: dict[str, str]
    failures: list[str]

    @property
    def problems(self) -> list[str]:
        return [*self.clashes.values(), *self.failures]


@functools.cache
def discover() -> Registry:
    found: dict[str, list[Installed]] = defaultdict(list)
    failures = []
    for entry in entry_points(group=hooks.PROJECT):
        package = entry.dist.name if entry.dist else entry.module
        try:
            strategies = _load(entry)
        except (Exception, SystemExit) as error:
            failures.append(f"plugin {entry.name!r} of {package} failed to load: {describe(error)}")
            continue
        for strategy in strategies:
            if all(other.strategy is not strategy for other in found[strategy.name]):
                found[strategy.name].append(Installed(strategy, package))
    usable = {name: claims[0] for name, claims in sorted(found.items()) if len(claims) == 1}
    clashes = {
        name: f"strategy {name!r} is provided by "
        f"{' and by '.join(sorted(claim.package for claim in claims))}; uninstall all but one"
        for name, claims in found.items()
        if len(claims) > 1
    }
    return Registry(usable, clashes, failures)


def find_strategy(name: str) -> type[Strategy]:
    """An installed strategy by its name, or any class by `module:Class`."""
    if ":" in name:
        module, _, attribute = name.partition(":")
        try:
            return _checked(getattr(importlib.import_module(module), attribute))
        except (Exception, SystemExit) as error:
            raise StrategyError(f"strategy {name!r} failed to load: {describe(error)}") from error
    registry = discover()
    if name in registry.clashes:
        raise StrategyError(registry.clashes[name])
    if name not in registry.usable:
        unknown = f"unknown strategy {name!r}; installed: {', '.join(registry.usable)}"
        raise StrategyError("; ".join([unknown, *registry.failures]))
    return registry.usable[name].strategy


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def _load(entry: EntryPoint) -> list[type[Strategy]]:
    # A manager for each plugin tells whose strategy, or whose failure, each one is.
    manager = pluggy.PluginManager(hooks.PROJECT)
    manager.add_hookspecs(hooks)
    manager.register(entry.load(), entry.name)
    manager.check_pending()
    answers = manager.hook.kvfill_strategies()
    if not answers:
        raise TypeError("it has no @hookimpl kvfill_strategies() that returns its strategies")
    return [_checked(strategy) for answer in answers for strategy in answer]


def _checked(strategy: object) -> type[Strategy]:
    if not (isinstance(strategy, type) and issubclass(strategy, Strategy)):
        raise TypeError(f"{strategy!r} is not a subclass of kvfill.plugins.Strategy")
    name = getattr(strategy, "name", None)
    if not isinstance(name, str) or not name or ":" in name or name in RESERVED_NAMES:
        raise TypeError(
            f"{strategy.__name__} needs a `name`, with no colon and not one of {RESERVED_NAMES}"
        )
    if not issubclass(strategy.Options, StrategyOptions) or "name" in strategy.Options.model_fields:
        raise TypeError(
            f"{strategy.__name__}.Options must subclass kvfill.plugins.StrategyOptions, "
            "and have no field called `name`"
        )
    return strategy
