"""kvfill's logger, whose warnings can also be collected as data."""

import logging
from weakref import WeakSet

PREFIX = "kvfill: "
# A plugin may warn of something new in every step.
MAX_WARNINGS = 100
# The `extra` of a warning to whoever runs a server. A measurement leaves it out, since it shows no
# output, shares no blocks and counts its real prefills.
FOR_SERVERS = {"for_servers": True}


class WarningCollector:
    """The distinct warnings of this process while it lives, however logging is configured."""

    def __init__(self) -> None:
        self.messages: list[str] = []
        self.kinds: dict[str, str] = {}  # of the messages that have one
        _collectors.add(self)

    def add(self, message: str, kind: str | None = None) -> None:
        if kind:
            self.kinds[message] = kind
        if len(self.messages) == MAX_WARNINGS:
            message = f"there were more warnings than these {MAX_WARNINGS}."
        if len(self.messages) <= MAX_WARNINGS and message not in self.messages:
            self.messages.append(message)


_collectors: WeakSet[WarningCollector] = WeakSet()


class _CollectedLogger(logging.Logger):
    """A handler would not do: vLLM removes handlers, and its level can silence them."""

    def isEnabledFor(self, level: int) -> bool:
        return level >= logging.WARNING or super().isEnabledFor(level)

    def handle(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING and not hasattr(record, "for_servers"):
            for collector in _collectors:
                collector.add(_message_of(record), getattr(record, "kind", None))
        if super().isEnabledFor(record.levelno):
            record.msg = f"{PREFIX}{record.msg}"
            super().handle(record)


def _message_of(record: logging.LogRecord) -> str:
    try:
        return record.getMessage()
    except (TypeError, ValueError, KeyError):  # A bad format must not kill the engine.
        return f"{record.msg} {record.args}"


# A child of vLLM's logger, so that its lines follow the engine's level, format and destination.
logger = logging.getLogger("vllm.kvfill")
logger.__class__ = _CollectedLogger
