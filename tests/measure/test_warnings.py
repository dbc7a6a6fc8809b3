"""Warnings as data."""

import logging

import pytest

from kvfill.log import MAX_WARNINGS, WarningCollector
from kvfill.measure.engines.local.engine import SERVING_WARNINGS
from kvfill.plugins import logger
from tests.support.rig import Rig


@pytest.mark.parametrize("level", [logging.INFO, logging.CRITICAL])
def test_they_are_collected_whatever_is_logged(level, log):
    collector = WarningCollector()
    logger.setLevel(level)
    logger.info("no warning")
    for _ in range(2):
        logger.warning("%d%% wrong", 5)
    logger.setLevel(logging.NOTSET)
    assert collector.messages == ["5% wrong"]
    assert log.count("WARNING kvfill: 5% wrong") == 2 * (level == logging.INFO)


def test_a_plugin_cannot_flood_or_break_the_collector(monkeypatch):
    monkeypatch.setattr(logger, "disabled", True)
    collector = WarningCollector()
    logger.warning("%d", "no number")
    for step in range(3 * MAX_WARNINGS):
        logger.warning("step %d", step)
    first, *_, last = collector.messages
    assert (first, len(collector.messages)) == ("%d ('no number',)", MAX_WARNINGS + 1)
    assert last.startswith("there were more warnings")


def test_the_warnings_that_a_measurement_leaves_out_are_still_the_connectors():
    collector = WarningCollector()
    rig = Rig(prefix_caching=True)
    rig.add(20, sampling={"prompt_logprobs": 1})
    rig.step()
    for start in SERVING_WARNINGS:
        assert any(message.startswith(start) for message in collector.messages), start
