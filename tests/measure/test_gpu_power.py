"""A GPU's power and clock, from what NVML answers."""

import pytest
from vllm.third_party import pynvml

from kvfill.measure.engines.gpu_power import Gpus, PowerReading, mark_load
from tests.support.scripted import run_of


@pytest.fixture
def two_cards(monkeypatch):
    def handle_of(uuid):
        if uuid not in ("GPU-quick", "GPU-slow"):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return (1980, 579_000) if uuid == "GPU-quick" else (1830, 697_000)

    def power_of(handle, names):
        field = pynvml.c_nvmlFieldValue_t(nvmlReturn=pynvml.NVML_SUCCESS)
        field.value.uiVal = {pynvml.NVML_FI_DEV_POWER_INSTANT: handle[1]}[names[0]]
        return [field]

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", handle_of)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetClockInfo", lambda handle, kind: handle[0])
    monkeypatch.setattr(pynvml, "nvmlDeviceGetFieldValues", power_of)


def test_the_slowest_of_the_cards_that_nvml_knows_is_read(two_cards):
    assert Gpus(["quick", "slow", "elsewhere", None]).read() == (1830, 697)


def test_without_nvml_or_the_card_there_is_no_reading():
    assert Gpus(["0123"]).read() is None


def test_only_the_readings_of_the_timed_steps_count():
    run = run_of([(0, 1000 + 100 * step, 1) for step in range(20)], sent_at=50.0)
    idle, loaded = PowerReading(1980, 70), PowerReading(1830, 697)
    mark_load(run, {50.1: idle, 50.5: idle, 52.0: loaded, 53.5: idle})
    assert (run.clock_mhz, run.power_w) == loaded
