"""How long an emulated device takes, on a clock that the test moves."""

from types import SimpleNamespace

import pytest

from hetps._comm.transport.loop import Loop
from hetps._model.costs import OpCost
from hetps._pipeline.processor import RealProcessor


@pytest.mark.parametrize(
    ("model", "expected"),
    [(None, [30, 20, 20, 50, 20]), (lambda cost: cost.samples, [10] * 3 + [40, 12])],
)
def test_a_slowdown_does_not_multiply_the_machines_noise(monkeypatch, model, expected):
    now = [0.0]

    def advance(until):
        now[0] = max(now[0], until)

    clocks = SimpleNamespace(perf_counter=lambda: now[0], thread_time=lambda: now[0])
    monkeypatch.setattr("hetps._pipeline.processor.time", clocks)
    loop, taken = Loop(lambda: now[0], advance), []
    processor = RealProcessor(SimpleNamespace(loop=loop), model=model)
    for samples, seconds in [(1, 3), (1, 2), (1, 9), (4, 5), (1, 12)]:
        start = now[0]
        loop.run(
            processor.compute(lambda s=seconds: advance(now[0] + s), OpCost(samples=samples), 10)
        )
        taken.append(now[0] - start)
    assert taken == expected
