"""kvfill's logger."""

import logging

PREFIX = "kvfill: "


def _add_prefix(record: logging.LogRecord) -> bool:
    record.msg = PREFIX + record.msg
    return True


# A child of vLLM's logger, so that its lines follow the engine's level, format and destination.
logger = logging.getLogger("vllm.kvfill")
logger.addFilter(_add_prefix)
