import gc
import logging
import os
import tempfile

import pytest
import torch
from hypothesis import HealthCheck, settings

from kvfill.log import logger
from tests.support.installed import INTERPRETED, LATEST

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")

pytest.register_assert_rewrite("tests.support.engines")
pytest_plugins = ["pytester", "tests.support.fixtures"]

MARKERS = [
    "both_engines: an engine test that also runs on the latest vLLM, which is slower without a GPU",
    "latest_only: an engine test of something that only the latest vLLM can run without a GPU",
]


def pytest_configure(config):
    # No test may find, or leave, a starter recording in the user's own cache folder.
    starters = tempfile.TemporaryDirectory(prefix="kvfill-starters-")
    config.add_cleanup(starters.cleanup)
    os.environ["KVFILL_CACHE"] = starters.name
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)


def is_for_this_engine(item):
    markers = {marker.name for marker in item.iter_markers()}
    if "latest_only" in markers:
        return LATEST
    return not INTERPRETED or "engine" not in markers or "both_engines" in markers


def pytest_collection_modifyitems(config, items):
    config.hook.pytest_deselected(items=[item for item in items if not is_for_this_engine(item)])
    items[:] = filter(is_for_this_engine, items)


def pytest_runtest_setup(item):
    # Each later collection would walk all of torch and vLLM again, for half a second.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("there is no CUDA device")


@pytest.fixture
def log():
    """kvfill's log lines. vLLM's logger does not propagate, so caplog would miss them."""
    lines = []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(f"{record.levelname} {record.getMessage()}")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    yield lines
    logger.removeHandler(handler)


@pytest.fixture
def no_child(monkeypatch):
    """The public calls run their job in this process, which is quicker, and sees its patches."""
    monkeypatch.setattr("kvfill.measure.api.run_isolated", lambda job, *given: job(*given))
