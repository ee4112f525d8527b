"""A GPU's work is timed by events, not by how long the host takes to queue it."""

import time

import pytest

from hetps._core.devices import gpu
from hetps._core.devices.timeline import GpuTimeline

import gpus

pytestmark = gpus.needs_standin


@pytest.fixture
def clock(monkeypatch):
    """The seconds of both the host and the stand-in, which pass only when a test says so."""
    now = [100.0]
    monkeypatch.setattr(
        gpus.load_cupy().cuda, "time", type("", (), {"perf_counter": lambda: now[0]})
    )
    return now


def queue_work(clock, seconds):
    stream = gpus.load_cupy().cuda.get_current_stream()
    stream._work.append(lambda: clock.__setitem__(0, clock[0] + seconds))


def test_timestamps_tell_when_the_gpu_came_to_them(clock):
    timeline = GpuTimeline(gpu(), lambda: clock[0] - 90)
    stamps = [timeline.stamp()]
    for seconds in (2, 3):
        queue_work(clock, seconds)
        stamps.append(timeline.stamp())
    assert [stamp.queued for stamp in stamps] == [10, 10, 10]
    timeline.update()
    assert stamps[-1].seconds is None
    timeline.update(wait=True)
    clock[0] += 7  # The GPU is idle.
    stamps.append(timeline.stamp())
    timeline.update(wait=True)
    assert [stamp.seconds for stamp in stamps] == [10, 12, 15, 22]


def test_a_profile_and_a_slowdown_get_the_gpus_time(clock):
    assert gpu().timed(lambda: queue_work(clock, 4) or "result", time.thread_time) == ("result", 4)
