import copy
import time
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI

import hetps
from hetps._comm.transport.loans import Borrower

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


@pytest.mark.parametrize("servers", sorted({1, max(1, WORLD.size - 2)}))
def test_a_server_reads_long_pushes_where_the_workers_wrote_them(monkeypatch, servers):
    given_back, give_back = [], Borrower.give_back
    monkeypatch.setattr(Borrower, "give_back", lambda self: given_back.append(give_back(self)))
    ramp = np.arange(200_000.0)
    ps = hetps.ParameterServer({"w": 0 * ramp}, D=1, servers=servers)
    for step in range(0 if ps.worker is None else STEPS):
        weights = ps.pull()["w"]
        assert (weights == weights[1] * ramp).all()  # No push is there in part.
        assert weights[1] // 100**ps.worker % 100 == step * (step - 1) // 2
        ps.push({"w": step * 100**ps.worker * ramp})
    final = ps.serve() if ps.worker is None else ps.close()
    assert (final["w"] == sum(range(STEPS)) * sum(100**n for n in range(ps.workers)) * ramp).all()
    assert len(given_back) == (ps.worker is None) * ps.workers * STEPS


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


def test_a_state_dict_keeps_its_buffers_as_in_a_plain_loop():
    """Only worker 0 has gradients, so its plain loop is the whole truth."""
    torch = pytest.importorskip("torch")

    def build(seed):
        torch.manual_seed(seed)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4)).double()
        model[1].running_mean += seed
        return model

    def step(model, seed):
        model.zero_grad()
        x = torch.tensor(np.random.default_rng(seed).normal(size=(8, 3)))
        model(x).sin().sum().backward()
        return {name: -0.1 * p.grad for name, p in model.named_parameters()}

    plain, model = build(0), build(WORLD.rank)
    for n in range(3):
        for name, update in step(plain, n).items():
            plain.get_parameter(name).data += update
    ps = hetps.ParameterServer(model.state_dict(), buffers=dict(model.named_buffers()))
    if ps.worker is not None:
        for n in range(3 + ps.worker):
            ps.pull(out=model.state_dict())
            assert model[1].num_batches_tracked == n
            assert n or not model[1].running_mean.any()
            updates = {k: v * (ps.worker == 0) for k, v in step(model, n + 9 * ps.worker).items()}
            ps.push(updates, buffers=model.state_dict())
        with pytest.raises(hetps.HetpsError, match="buffers lacks"):
            ps.push(updates)
        with pytest.raises(hetps.HetpsError, match="is a buffer"):
            ps.push(model.state_dict(), buffers=model.state_dict())
    final = ps.serve() if ps.worker is None else ps.close()
    torch.testing.assert_close(final, dict(plain.state_dict()), rtol=0, atol=1e-12)


def test_the_example_in_the_docs_equals_a_plain_loop(shared_folder, monkeypatch):
    """With batch norm, a tied weight, a frozen one, and a buffer that is not saved."""
    torch = pytest.importorskip("torch")
    nn = torch.nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).double()
    model[2].weight = model[0].weight
    model[2].bias.requires_grad_(False)
    model.register_buffer("unsaved", torch.ones(1), persistent=False)
    plain, loss, batches = copy.deepcopy(model), nn.MSELoss(), torch.randn(3, 2, 8, 3).double()
    optimizer = torch.optim.SGD(plain.parameters(), lr=0.1 / (WORLD.size - 1))
    for x, y in batches:
        optimizer.zero_grad()
        loss(plain(x), y).backward()
        optimizer.step()
    page = (Path(__file__).parents[2] / "docs/how-to/use-the-parameter-server.md").read_text()
    monkeypatch.chdir(shared_folder)
    mine = [] if WORLD.rank else batches
    names = {"hetps": hetps, "model": model, "loss": loss, "my_batches": mine}
    exec(page.split("```python")[1].split("```")[0], names)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


@pytest.mark.parametrize("buffers", ["w", ["v"], ["w"], [np.zeros(2)], None])
def test_buffers_must_name_some_of_the_params(buffers):
    with pytest.raises(hetps.HetpsError, match="buffers"):
        hetps.ParameterServer({"w": np.zeros(2)}, buffers=buffers)


def test_a_tied_out_takes_only_equal_values():
    tied = dict.fromkeys(np.array(["a", "b"]), np.zeros(2))
    ps = hetps.ParameterServer(tied, D=(np.int64 if WORLD.rank else int)(0))
    if ps.worker is not None:
        ps.push({"a": np.ones(2), "b": np.ones(2)})
        ps.pull()
    if ps.worker == 0:
        assert ps.pull(out=tied)["b"].tolist() == [ps.workers] * 2
        ps.push({"a": np.ones(2), "b": np.zeros(2)})
        with pytest.raises(hetps.HetpsError, match="share memory"):
            ps.pull(out=tied)
    final = ps.serve() if ps.worker is None else ps.close()
    assert (final["a"] - final["b"]).tolist() == [1, 1]


def test_many_keys_of_mixed_dtypes_travel_together_and_can_be_audited(shared_folder):
    params = {f"{n:03}": np.full(2, n, ["f4", "i8", "f8"][n % 3]) for n in range(300)}
    ps = hetps.ParameterServer(params, record=shared_folder / "record")
    if ps.worker is not None:
        ps.pull()
        ps.push(params)
    final = ps.serve() if ps.worker is None else ps.close()
    for name, start in params.items():
        assert final[name].dtype == start.dtype
        assert (final[name] == start * (1 + ps.workers)).all()
    run = Run(shared_folder / "record")
    assert run.failures(replay=False) == {}
    assert len(run.history.header.blocks) == 3
