import time

import numpy as np
import pytest
from mpi4py import MPI

import hetps

from support import Run

WORLD = MPI.COMM_WORLD
STEPS = 13


@pytest.mark.parametrize("servers", sorted({1, max(1, WORLD.size - 3)}))
@pytest.mark.parametrize(("D", "Nm"), [(0, 1), (2, 1), (0, 4), (1, 3), (None, 2)])
def test_the_weights_themselves_show_what_a_pull_held(shared_folder, D, Nm, servers):
    """Update p of worker j is a one at [j, p - 1], so a pull spells out its own contents."""
    shape = (WORLD.size - servers, STEPS)
    params = {"ledger": np.full(shape, float(WORLD.rank)), "count": np.array([5])}
    ps = hetps.ParameterServer(params, D, Nm, servers, record=shared_folder / "record")
    totals, seen = [STEPS - 2 * worker for worker in range(ps.workers)], {}
    if ps.worker is None:
        final = ps.serve()
    else:
        for p in range(1, totals[ps.worker] + 1):
            ledger = ps.pull()["ledger"]
            seen[p] = sees = ledger.sum(axis=1).astype(int)
            assert (ledger == (np.arange(STEPS) < sees[:, None])).all()
            assert sees[ps.worker] == p - 1
            least = 0 if D is None else Nm * max(0, (p - Nm) // Nm - D)
            assert (sees >= np.minimum(least, totals)).all()
            update = np.zeros(shape)
            update[ps.worker, p - 1] = 1
            time.sleep(0.002 * ps.worker)
            ps.push({"ledger": update, "count": np.array([1])})
            update[...] = 99
            assert ps.clock == p // Nm
        final = ps.close()
    assert (final["ledger"] == (np.arange(STEPS) < np.array(totals)[:, None])).all()
    assert final["count"].tolist() == [5 + sum(totals)]
    run = Run(shared_folder / "record")
    assert run.failures(replay=False) == {}
    recorded = run.sees()
    assert all(list(recorded(ps.worker, p, "ledger")) == sees.tolist() for p, sees in seen.items())


def test_a_worker_may_push_without_pulling():
    ps = hetps.ParameterServer({"w": np.zeros(2_000_000, np.float32)}, D=0)
    if ps.worker is not None:
        for _ in range(6):
            ps.push({"w": np.ones(2_000_000, np.float32)})
            assert len(ps._replicas[0]._waves) <= 1
    final = ps.serve() if ps.worker is None else ps.close()
    assert (final["w"] == 6 * ps.workers).all()


def test_tensors_and_out():
    torch = pytest.importorskip("torch")
    params = dict(torch.nn.Linear(3, 2).to(torch.bfloat16).named_parameters())
    torch.nn.init.zeros_(params["bias"])
    ps = hetps.ParameterServer(params, D=0)
    if ps.worker is not None:
        ps.push({name: torch.ones_like(value) for name, value in params.items()})
        assert ps.pull(out=params)["bias"] is params["bias"]
        assert (params["bias"] >= ps.workers).all()
    final = ps.serve() if ps.worker is None else ps.close()
    assert list(final) == ["weight", "bias"]
    assert torch.equal(final["bias"], torch.full((2,), ps.workers, dtype=torch.bfloat16))


def test_misuse_is_refused_and_changes_nothing():
    ps = hetps.ParameterServer({"a": np.zeros(2), "bias": np.zeros(1, int)})
    good = {"a": np.ones(2), "bias": np.ones(1, int)}
    if ps.worker is None:
        with pytest.raises(hetps.HetpsError, match="is a server"):
            ps.pull()
        final = ps.serve()
    else:
        for bad, message in [
            ({"a": np.ones(2)}, "lacks 'bias'"),
            (good | {"bais": np.ones(1)}, "Did you mean 'bias'"),
            (good | {"a": np.ones(1)}, "shape"),
            (good | {"bias": np.ones(1) / 2}, "float64"),
        ]:
            with pytest.raises(hetps.HetpsError, match=message):
                ps.push(bad)
        final = ps.close()
        with pytest.raises(hetps.HetpsError, match="closed"):
            ps.push(good)
    assert not final["a"].any()


def test_bad_or_differing_settings_are_refused_everywhere(shared_folder):
    params = {"w": np.zeros(2)}
    with pytest.raises(hetps.MismatchError, match="D=1"):
        hetps.ParameterServer(params, D=WORLD.rank)
    with pytest.raises(hetps.MismatchError, match=r"float64\[1\]"):
        hetps.ParameterServer({"w": np.zeros(WORLD.rank)})
    with pytest.raises(hetps.HetpsError, match=f"mpirun -n {WORLD.size + 1}"):
        hetps.ParameterServer(params, servers=WORLD.size)
    (shared_folder / "precious").touch()
    with pytest.raises(hetps.HetpsError, match="already exists"):
        hetps.ParameterServer(params, record=shared_folder)
