"""Warnings as data."""

import logging

import pytest

from kvfill.log import MAX_WARNINGS, WarningCollector
from kvfill.measure.engines.caveats import Announcer
from kvfill.measure.fills.caveats import FillKind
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


def test_a_measurement_leaves_out_what_only_a_server_is_warned_of(log):
    collector = WarningCollector()
    rig = Rig(prefix_caching=True)
    rig.add(20, sampling={"prompt_logprobs": 1})
    rig.step()
    for words in ("OUTPUTS ARE NOT MEANINGFUL", "prefix caching is on", "a request runs a real"):
        assert any(words in line for line in log), words
    assert collector.messages == []


def test_each_is_announced_once_and_keeps_its_kind():
    notices = []
    announcer = Announcer(WarningCollector(), notices.append)
    FillKind.SYNTHETIC_FILL.warn(why="100%s", remedy="{x}")
    logger.warning("a plugin's")
    announcer.caveats(["a worker's"])
    caveats = announcer.caveats(["a plugin's"])
    assert [each.kind for each in caveats] == ["synthetic_fill", "connector", "connector"]
    assert [notice.caveat for notice in notices] == caveats
    assert "100%s. {x}" in caveats[0].message
