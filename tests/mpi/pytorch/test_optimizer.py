"""DistributedOptimizer, against one process and against a serial loop of the staleness rule."""

import copy
import io
import random
import time

import pytest
import torch
from mpi4py import MPI
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import clip_grad_norm_, parameters_to_vector, vector_to_parameters
from torch.optim.lr_scheduler import StepLR
from torch.testing import assert_close

import hetps
from hetps._audit import history
from hetps._audit.folder import audit
from hetps.torch import DistributedOptimizer

from support import FORMATS

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.rank, WORLD.size
LAST, WORKERS = SIZE - 1, range(SIZE)
EVEN, UNEVEN = [12] * SIZE, [11, 5, 14][:SIZE]


@pytest.fixture(autouse=True)
def _short_timeout():
    hetps.init(timeout=60)


def build(device="cpu", seed=0, hidden=6):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(4, hidden), nn.Tanh(), nn.Linear(hidden, 3)).double().to(device)


def batch(worker, step, device="cpu", size=4):
    generator = torch.Generator().manual_seed(100 * step + worker)
    return torch.randn(size, 7, generator=generator, dtype=torch.float64).to(device).split(4, 1)


def weights(model):
    return parameters_to_vector(model.parameters()).detach().cpu()


def adam(model):
    return torch.optim.AdamW(model.parameters(), 0.03)


def learn(model, optimizer, x, y, before_clipping=lambda: None):
    """Two backward passes, clipping and a step."""
    optimizer.zero_grad()
    for rows in (slice(0, None, 2), slice(1, None, 2)):
        (mse_loss(model(x[rows]), y[rows]) / 2).backward()
    before_clipping()
    clip_grad_norm_(model.parameters(), 0.5)
    optimizer.step()


class Script:
    """A user's loop, whose ranks start from different weights and stumble at random."""

    def __init__(self, device, /, **keywords):
        self.device, self.model, self.used = device, build(device, seed=RANK), []
        self.optimizer = DistributedOptimizer(adam(self.model), self.model, **keywords)
        self.scheduler = StepLR(self.optimizer, 4, 0.5)

    def run(self, last, size=4):
        for step in range(self.scheduler.last_epoch + 1, last + 1):
            time.sleep(0.004 * (random.Random(step * SIZE + RANK).random() < 0.25))
            self.used.append(weights(self.model))
            x, y = batch(RANK, step, self.device, size)
            learn(self.model, self.optimizer, x, y, self.optimizer.synchronize)
            self.scheduler.step()
        return self

    def finish(self):
        self.optimizer.finish()
        return weights(self.model)

    def save(self):
        parts = (self.model, self.optimizer, self.scheduler)
        torch.save([each.state_dict() for each in parts], file := io.BytesIO())
        return file.getvalue()

    def load(self, saved):
        parts = (self.model, self.optimizer, self.scheduler)
        for part, state in zip(parts, torch.load(io.BytesIO(saved)), strict=True):
            part.load_state_dict(state)
        return self


def serial(steps, sees, share=1 / SIZE):
    """The weights of each (worker, step), and the final ones. `sees` gives the updates in them."""
    models = [build() for _ in WORKERS]
    optimizers = [*map(adam, models)]
    schedulers = [StepLR(each, 4, 0.5) for each in optimizers]
    start, updates, used = weights(models[0]), [[] for _ in WORKERS], [[] for _ in WORKERS]
    for worker in [*WORKERS] * sum(steps):
        if (step := len(updates[worker]) + 1) > steps[worker]:
            continue
        counts = list(zip(updates, sees(worker, step), strict=True))
        if all(len(made) >= count for made, count in counts):
            used[worker].append(before := start + sum(sum(made[:n]) for made, n in counts))
            vector_to_parameters(before.clone(), models[worker].parameters())
            learn(models[worker], optimizers[worker], *batch(worker, step))
            schedulers[worker].step()
            updates[worker].append(share * (weights(models[worker]) - before))
    return used[RANK], start + sum(map(sum, updates))


def least(steps, wave, bound):
    def sees(worker, step):
        others = wave * max(0, (step - 1) // wave - bound)
        return [step - 1 if n == worker else min(others, steps[n]) for n in WORKERS]

    return sees


def assert_same(found, expected):
    assert_close(found, expected, rtol=0, atol=1e-9)


def audited(folder):
    WORLD.Barrier()
    attempts = history.load(folder)
    assert [each.problems for each in audit(folder, attempts) if each.problems] == []
    return attempts


def test_bsp_equals_one_process_with_unequal_batches(device, shared_folder):
    sizes = [2 * (worker + 1) for worker in WORKERS]
    script = Script(device, share=sizes[RANK] / sum(sizes), record=shared_folder)
    scheduler = StepLR(optimizer := adam(model := build()), 4, 0.5)
    for step in range(1, 13):
        parts = zip(*(batch(n, step, size=sizes[n]) for n in WORKERS), strict=True)
        learn(model, optimizer, *map(torch.cat, parts))
        scheduler.step()
    assert_same(script.run(12, sizes[RANK]).finish(), weights(model))
    assert audited(shared_folder)[0].totals == EVEN


def test_under_bsp_a_worker_that_has_finished_adds_nothing(device, shared_folder):
    scheduler = StepLR(optimizer := adam(model := build()), 4, 0.5)
    for step in range(1, max(UNEVEN) + 1):
        optimizer.zero_grad()
        for x, y in (batch(n, step) for n in WORKERS if step <= UNEVEN[n]):
            (mse_loss(model(x), y) / SIZE).backward()
        clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        scheduler.step()
    assert_same(Script(device, record=shared_folder).run(UNEVEN[RANK]).finish(), weights(model))
    assert audited(shared_folder)[0].totals == UNEVEN


@pytest.mark.parametrize("steps", [EVEN, UNEVEN], ids=["even", "uneven"])
@pytest.mark.parametrize(
    "keys",
    [
        {"mode": "wsp", "Nm": 3, "D": 0},
        {"mode": "wsp", "Nm": 2, "D": 2, "servers": 1, "pull": "lazy", "device": "cpu"},
        {"mode": "ssp", "D": 1, "combine": "sum"},
    ],
    ids=str,
)
def test_a_deterministic_run_equals_a_serial_loop_of_the_rule(device, shared_folder, keys, steps):
    script = Script(device, **keys, deterministic=True, record=shared_folder).run(steps[RANK])
    sees = least(steps, keys.get("Nm", 1), keys["D"])
    expected = serial(steps, sees, share=1 if "combine" in keys else 1 / SIZE)
    assert_same((script.used, script.finish()), expected)
    assert audited(shared_folder)[0].totals == steps


@pytest.mark.parametrize("steps", [EVEN, UNEVEN], ids=["even", "uneven"])
def test_diloco_equals_a_serial_loop(device, shared_folder, steps):
    models = [build() for _ in WORKERS]
    schedulers = [StepLR(adam(each), 4, 0.5) for each in models]
    outer = torch.optim.SGD([served := weights(models[0])], 0.7, 0.9, nesterov=True)
    for first in range(0, max(steps), 3):
        for n, (model, scheduler) in enumerate(zip(models, schedulers, strict=True)):
            vector_to_parameters(served.clone(), model.parameters())
            for step in range(first + 1, min(first + 3, steps[n]) + 1):
                learn(model, scheduler.optimizer, *batch(n, step))
                scheduler.step()
        served.grad = sum(served - weights(each) for each in models) / SIZE
        outer.step()
    script = Script(device, mode="diloco", wave=3, record=shared_folder).run(steps[RANK])
    assert_same(script.finish(), served)
    audited(shared_folder)


@pytest.mark.parametrize("compress", ["none", "int8"])
def test_a_resume_after_finish_keeps_the_outer_momentum_and_the_residuals(device, compress):
    keys = {"mode": "diloco", "wave": 3, "compress": compress}
    whole, first = Script(device, **keys).run(12).finish(), Script(device, **keys).run(6)
    first.finish()
    saved = first.save()
    assert_same(Script(device, **keys).load(saved).run(12).finish(), first.run(12).finish())
    assert_close(first.finish(), whole, rtol=0, atol=1e-9 if compress == "none" else 0.05)
    assert any(key.startswith("residual") for key in first.optimizer._carried) == (
        compress != "none"
    )


def tight():
    return lambda clocks: 0


@pytest.mark.parametrize(
    "keys",
    [
        {"mode": "wsp", "Nm": 3, "D": 1},
        {"mode": "ssp", "D": 2, "pull": "lazy"},
        {"mode": "ssp", "D": 3, "policy": f"{__file__}:tight"},
        {"mode": "asp"},
    ],
    ids=["wsp", "lazy", "policy", "asp"],
)
def test_a_free_run_saw_what_its_record_says(device, shared_folder, keys):
    script = Script(device, **keys, record=shared_folder).run(UNEVEN[RANK])
    final, (attempt,) = script.finish(), audited(shared_folder)
    seen = {(use.worker, use.minibatch): use.sees for use in attempt.forward}
    assert_same((script.used, final), serial(UNEVEN, lambda *key: seen[key]))
    assert "policy" not in keys or {use.bound for use in attempt.forward} == {None, 0}


def add_ones(optimizer, model, steps):
    """Under SGD with a rate of 1, each step adds 1 to every weight."""
    for _ in range(steps):
        for each in model.parameters():
            each.grad = -torch.ones_like(each)
        optimizer.step()


def counting(device, /, dtype=torch.float64, width=3, **keywords):
    model = nn.Linear(width, width).to(device, dtype)
    for each in model.parameters():
        nn.init.zeros_(each)
    return DistributedOptimizer(torch.optim.SGD(model.parameters(), 1), model, **keywords), model


@pytest.mark.parametrize("mode", ["bsp", "wsp", "asp", "groups"])
def test_training_goes_on_after_finish(device, shared_folder, mode):
    """The weights are long enough to be lent, and a worker may take no step at all."""
    optimizer, model = counting(device, width=300, mode=mode, Nm=3, record=shared_folder)
    total = 0
    for steps in (UNEVEN, [0, 4, 2][:SIZE], [0] * SIZE, EVEN):
        add_ones(optimizer, model, steps[RANK])
        optimizer.finish()
        total += sum(steps) / SIZE
        assert_same(weights(model), torch.full_like(weights(model), total))
    assert len(audited(shared_folder)) == 4


def test_16_bit_weights_are_summed_in_float32(device):
    optimizer, model = counting(device, torch.bfloat16, mode="wsp", Nm=2, share=1 / 3)
    optimizer.param_groups[0]["lr"] = 3
    add_ones(optimizer, model, 1)
    optimizer.param_groups[0]["lr"] = 0
    add_ones(optimizer, model, 30)
    optimizer.finish()
    assert weights(model).unique().tolist() == [SIZE]


def test_a_busy_worker_does_not_hold_up_its_shard(device):
    optimizer, model = counting(device, mode="asp", share=1)
    add_ones(optimizer, model, 1)
    if RANK == 0:  # It has the controller too. It goes on only when the others are far ahead.
        requests = [WORLD.irecv(source=n) for n in WORKERS[1:]]
        while not MPI.Request.testall(requests)[0]:
            sum(range(10_000))
    else:
        add_ones(optimizer, model, 5)
        WORLD.send(None, 0)
    optimizer.finish()
    assert weights(model).unique().tolist() == [6 * SIZE - 5]


@pytest.mark.parametrize("saved_at", [2, 6, 8])
def test_a_deterministic_run_resumes_as_if_never_stopped(device, shared_folder, saved_at):
    keys = {"mode": "wsp", "Nm": 3, "D": 1, "deterministic": True}
    first = Script(device, **keys).run(saved_at)
    saved, final = first.save(), first.run(14).finish()
    second = Script(device, **keys, record=shared_folder).load(saved).run(14)
    assert_same((second.used, second.finish()), (first.used[saved_at:], final))
    audited(shared_folder)


@pytest.mark.skipif(SIZE != 2, reason="two ranks saved it")
def test_a_state_of_format_1_resumes():
    keys = {"mode": "wsp", "Nm": 3, "D": 1, "deterministic": True}
    saved = (FORMATS / f"optimizer-1/rank{RANK}.pt").read_bytes()
    resumed = Script("cpu", **keys).load(saved).run(14).finish()
    assert_same(resumed, Script("cpu", **keys).run(14).finish())


@pytest.mark.parametrize("mode", ["wsp", "asp", "groups"])
def test_states_saved_at_any_steps_hold_each_saved_step_once(device, mode):
    optimizer, model = counting(device, mode=mode, Nm=3, D=9)
    add_ones(optimizer, model, UNEVEN[RANK])
    saved = optimizer.state_dict()
    add_ones(optimizer, model, 7)
    optimizer.finish()
    optimizer, model = counting(device, mode=mode)
    optimizer.load_state_dict(saved)
    add_ones(optimizer, model, 2)
    optimizer.finish()
    assert_same(weights(model), torch.full_like(weights(model), sum(UNEVEN) / SIZE + 2))


def test_states_with_a_finish_between_them_are_refused():
    script = Script("cpu", mode="wsp")
    saved = [script.run(2).save(), script.finish(), script.run(4).save(), script.finish()]
    with pytest.raises(hetps.HetpsError, match="do not add up"):
        script.load(saved[2 * (RANK == LAST)])


def test_under_bsp_finish_gives_a_worker_that_took_no_step_the_optimizers_state(device):
    script = Script(device).run(3 * RANK)
    script.finish()
    state = [*script.optimizer.state_dict()["state"].values()]
    assert state[0]["step"] == 3 * LAST
    assert_close(state, WORLD.bcast(state, LAST), rtol=0, atol=0)


def test_bsp_resumes_from_rank_0s_state_alone(device):
    first = Script(device).run(5)
    saved = WORLD.bcast(None if RANK else first.save())
    assert_same(Script(device).load(saved).run(12).finish(), first.run(12).finish())


@pytest.mark.parametrize("is_finished", [False, True])
def test_rank_0s_state_alone_resumes_wsp_and_warns_if_it_is_partial(
    device, monkeypatch, is_finished
):
    monkeypatch.setattr("hetps.torch._optimizer.warn", (warnings := []).append)
    first = Script(device, mode="wsp", Nm=2).run(5)
    if is_finished:
        first.finish()
    saved, expected = WORLD.bcast((first.save(), weights(first.model)))
    first.finish()
    assert_same(Script(device, mode="wsp", Nm=2).load(saved).finish(), expected)
    assert len(warnings) == (RANK == 0 and not is_finished)


@pytest.mark.parametrize("mode", ["bsp", "wsp"])
def test_buffers_tied_frozen_and_unused_parameters(device, mode):
    torch.manual_seed(RANK)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)).double().to(device)
    model[2].weight, model[0].bias.requires_grad = model[0].weight, False
    model.unused, model.rare = (nn.Parameter(torch.ones(2, device=device)) for _ in range(2))
    optimizer = DistributedOptimizer(adam(model), model, mode, Nm=2)
    start = copy.deepcopy(model.state_dict())
    for step in range(5):
        optimizer.zero_grad()
        loss = model(batch(RANK, step, device)[0]).square().mean()
        (loss + model.rare.sum() if RANK == LAST else loss).backward()
        optimizer.step()
    statistics = WORLD.bcast(model[1].running_var.cpu())
    optimizer.finish()
    final = {name: value.cpu() for name, value in model.state_dict().items()}
    assert_close(final, WORLD.bcast(final, LAST), rtol=0, atol=0)
    assert_same(final["1.running_var"], statistics)
    unchanged = {name for name, value in start.items() if value.cpu().equal(final[name])}
    assert unchanged == {"unused", "0.bias"}


@pytest.mark.parametrize("clips", [False, True])
@pytest.mark.parametrize("mode", ["bsp", "wsp"])
def test_an_overflow_on_one_worker_under_a_grad_scaler(device, mode, clips):
    optimizer, model = counting(device, torch.float32, mode=mode, share=0.5)
    scaler = torch.amp.GradScaler(device.type)
    for step in range(3):
        optimizer.zero_grad()
        slope = torch.inf if (step, RANK) == (1, LAST) else 1.0
        scaler.scale(-slope * sum(each.sum() for each in model.parameters())).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_value_(model.parameters(), 10)
        scaler.step(optimizer)
        scaler.update()
    optimizer.finish()
    assert weights(model).unique().tolist() == [(3 * SIZE - (SIZE if mode == "bsp" else 1)) / 2]


def test_gradients_made_after_synchronize_are_combined_too(device):
    optimizer, model = counting(device)
    for slope in (100, RANK):
        model.zero_grad()
        (-slope * sum(each.sum() for each in model.parameters())).backward()
        if slope == 100:
            optimizer.synchronize()
    optimizer.step()
    assert_same(weights(model), torch.full_like(weights(model), LAST / 2))


def test_a_timeout_names_the_worker_that_holds_the_others_back():
    hetps.init(timeout=0.4)
    WORLD.Barrier()
    optimizer, model = counting("cpu", mode="wsp", Nm=2)
    add_ones(optimizer, model, 1)
    if RANK == LAST:
        WORLD.Barrier()
    with pytest.raises(hetps.PeerTimeoutError) as caught:
        add_ones(optimizer, model, 9)
    if RANK != LAST:
        WORLD.Barrier()
        assert caught.match(rf"in step, rank {RANK} waited 0.4 s for rank {LAST} on [^ ,]+\. ")


def test_ranks_that_differ_are_named():
    model = build(hidden=6 + (RANK == LAST))
    with pytest.raises(hetps.MismatchError, match=rf"rank {LAST}: .* 0.weight: .* \(7, 4\)"):
        DistributedOptimizer(adam(model), model)
    with pytest.raises(hetps.MismatchError, match=rf"rank {LAST}: .*D=1"):
        counting("cpu", mode="wsp", D=int(RANK == LAST))
    optimizer, model = counting("cpu")
    optimizer.param_groups[0]["lr"] += RANK == LAST
    with pytest.raises(hetps.MismatchError, match=rf"rank {LAST}: step\(\) with lr=\[2.0\]"):
        add_ones(optimizer, model, 1)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"mode": "wps"}, "Did you mean 'wsp'"),
        ({"mode": "wsp", "D": -1}, "D"),
        ({"mode": "wsp", "Nm": 0}, "Nm"),
        ({"determinstic": True}, "deterministic"),
        ({"mode": "asp", "deterministic": True}, "has no bound"),
        ({"mode": "wsp", "servers": 9}, "servers=9 is more"),
        ({"mode": "wsp", "hosts": ["elsewhere"]}, "no rank runs on 'elsewhere'"),
        ({"mode": "wsp", "device": "cuda"}, "on one GPU"),
        ({"servers": 1}, "leave servers out"),
        ({"share": 32}, "at most 1"),
        ({"record": __file__}, "name another|not a folder"),
    ],
    ids=str,
)
def test_bad_keywords_are_refused(keywords, words):
    with pytest.raises(hetps.HetpsError, match=words):
        counting("cpu", **keywords)


def test_what_would_be_silently_wrong_is_refused():
    model = build()
    with pytest.raises(hetps.HetpsError, match="that the model lacks"):
        DistributedOptimizer(adam(model), model[0])
    model[0].requires_grad_(False)
    optimizer = DistributedOptimizer(adam(model), model, "wsp")
    learn(model, optimizer, *batch(RANK, 1))
    with pytest.raises(hetps.HetpsError, match="mid-training"):
        optimizer.load_state_dict(optimizer.state_dict())
    with pytest.raises(hetps.HetpsError, match="cannot be copied"):
        copy.deepcopy(optimizer)
    with optimizer._attempt._thread.paused(), pytest.raises(hetps.HetpsError, match="signal"):
        optimizer.state_dict()
    model[0].requires_grad_(True)
    with pytest.raises(hetps.HetpsError, match="before you unfreeze"):
        learn(model, optimizer, *batch(RANK, 2))
    optimizer.finish()
    learn(model, optimizer, *batch(RANK, 2))
    optimizer.finish()
    assert not model[0].weight.equal(build()[0].weight)
