import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mpi4py import MPI
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import hetps
from hetps.torch import DistributedOptimizer, ProportionalSampler

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size


@settings(max_examples=25)
@given(
    st.integers(SIZE, 200),
    st.integers(1, 40),
    st.lists(st.floats(1e-3, 1e3), min_size=SIZE, max_size=SIZE),
)
def test_an_epoch_has_every_sample_once(samples, batch_size, speeds):
    sampler = ProportionalSampler(range(samples), batch_size, speed=speeds[RANK])
    for _ in range(2):
        everyones = WORLD.allgather(list(sampler))
        assert {*map(len, everyones)} == {len(sampler)}
        assert all(rows for batches in everyones for rows in batches)
        dealt = [row for batches in everyones for rows in batches for row in rows]
        assert sorted(dealt) == [*range(samples)]
    total = min(samples, batch_size * SIZE)
    assert sampler.batch_sizes == pytest.approx([total * s / sum(speeds) for s in speeds], abs=SIZE)


def test_each_epoch_has_an_order_of_its_own_that_a_resume_finds_again():
    sampler = ProportionalSampler(range(100), 5)
    first, second = list(sampler), list(sampler)
    sampler.set_epoch(1)
    assert first != second == list(sampler)
    assert next(iter(ProportionalSampler(range(9), 2, shuffle=False))) == [2 * RANK, 2 * RANK + 1]


def test_measured_speeds_set_the_batches_and_the_shares(monkeypatch):
    """Rank 0 takes three times as long for a sample, on a clock that the test moves."""
    clock = [0.0]
    monkeypatch.setattr("hetps.torch._timer.perf_counter", lambda: clock[0])
    whole = 3 * SIZE - 2
    x = torch.randn(3 * whole * SIZE, 2, generator=torch.Generator().manual_seed(0)).double()
    model, alone = nn.Linear(2, 1).double(), nn.Linear(2, 1).double()
    optimizer = DistributedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    alone.load_state_dict(model.state_dict())
    sampler = ProportionalSampler(x, whole, optimizer, shuffle=False)
    runs = [
        (model, optimizer, DataLoader(x, batch_sampler=sampler)),
        (alone, torch.optim.SGD(alone.parameters(), 0.1), x.split(whole * SIZE)),
    ]
    for each, stepper, batches in runs * 2:
        for rows in batches:
            clock[0] += len(rows) * (1 if RANK else 3)
            stepper.zero_grad()
            (each(rows) - 1).square().mean().backward()
            stepper.step()
    assert sampler.batch_sizes == [SIZE] + [3 * SIZE] * (SIZE - 1)
    assert_close(model.state_dict(), alone.state_dict(), rtol=0, atol=1e-12)


def test_bad_arguments_are_refused():
    with pytest.raises(hetps.MismatchError, match=r"rank 0: ProportionalSampler\(9 samples"):
        ProportionalSampler(range(9 + RANK), 2)
    with pytest.raises(hetps.HetpsError, match="too few"):
        ProportionalSampler(range(1), 2)
    with pytest.raises(hetps.HetpsError, match=r"rank 0: .* speed must be"):
        ProportionalSampler(range(9), 2, speed=RANK)
