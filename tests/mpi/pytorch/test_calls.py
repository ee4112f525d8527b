"""Each call of torch.distributed, on hetps and on Gloo."""

import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from mpi4py import MPI
from torch.distributed import ReduceOp
from torch.testing import assert_close

import hetps

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

RANK, SIZE = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size
NEXT, BEFORE, LAST = (RANK + 1) % SIZE, (RANK - 1) % SIZE, SIZE - 1
CALLS = []


def call(function):
    CALLS.append(function)
    return function


def on(group, device, dtype=torch.float32, async_op=False):
    """What a call needs. Its values are small whole numbers, so every order of summing agrees."""

    def values(*shape, rank=RANK):
        random = torch.Generator().manual_seed(rank)
        return torch.randint(1, 5, shape, generator=random).to(device, dtype)

    def run(function, *arguments, **keywords):
        work = function(*arguments, **keywords, group=group, async_op=async_op)
        assert bool(work) == async_op
        assert not work or work.wait()

    def zeros(*shape):
        return torch.zeros(shape, dtype=dtype, device=device)

    return SimpleNamespace(group=group, values=values, run=run, zeros=zeros)


@call
def all_reduce(it):
    tensors = [it.values(), it.values(0), it.values(3, 5), it.values(100_000)]
    for x in tensors:
        it.run(dist.all_reduce, x)
    return tensors


@call
def all_reduce_with_other_strides(it):
    it.run(dist.all_reduce, x := it.values(3, 5).T)
    return x


@call
def all_reduce_coalesced(it):
    it.run(dist.all_reduce_coalesced, tensors := [it.values(2, 3), it.values(4)])
    return tensors


@call
def reduce(it):
    it.run(dist.reduce, x := it.values(7), LAST, ReduceOp.MAX)
    return x if RANK == LAST else None


@call
def broadcast(it):
    it.run(dist.broadcast, x := it.values(2, 4), LAST)
    return x


@call
def all_gather(it):
    it.run(dist.all_gather, outs := [it.zeros(2, 3) for _ in range(SIZE)], it.values(2, 3))
    return outs


@call
def all_gather_into_tensor(it):
    it.run(dist.all_gather_into_tensor, out := it.zeros(2 * SIZE, 3), it.values(2, 3))
    return out


@call
def all_gather_in_place(it):
    out = it.values(4 * SIZE)
    it.run(dist.all_gather_into_tensor, out, out[4 * RANK :][:4])
    return out


@call
def all_gather_coalesced(it):
    outs = [[it.zeros(2), it.zeros(3, 1)] for _ in range(SIZE)]
    it.run(dist.all_gather_coalesced, outs, [it.values(2), it.values(3, 1)])
    return outs


@call
def gather(it):
    outs = [it.zeros(5) for _ in range(SIZE)] if RANK == LAST else None
    it.run(dist.gather, it.values(5), outs, LAST)
    return outs


@call
def scatter(it):
    pieces = [*it.values(SIZE, 2, 3)] if RANK == LAST else None
    it.run(dist.scatter, out := it.zeros(2, 3), pieces, LAST)
    return out


@call
def reduce_scatter(it):
    it.run(dist.reduce_scatter, out := it.zeros(3), [*it.values(SIZE, 3)])
    return out


@call
def reduce_scatter_tensor(it):
    it.run(dist.reduce_scatter_tensor, out := it.zeros(2, 3), it.values(2 * SIZE, 3))
    return out


@call
def all_to_all_single(it):
    it.run(dist.all_to_all_single, out := it.zeros(2 * SIZE, 3), it.values(2 * SIZE, 3))
    return out


def rows(source, dest):
    return (2 * source + dest) % 4


@call
def uneven_all_to_all_single(it):
    sent, received = [rows(RANK, n) for n in range(SIZE)], [rows(n, RANK) for n in range(SIZE)]
    out = it.zeros(sum(received), 2)
    it.run(dist.all_to_all_single, out, it.values(sum(sent), 2), received, sent)
    return out


@call
def barrier(it):
    it.run(dist.barrier)


@call
def send_and_recv(it):
    out, source = it.zeros(2, 3), None
    if RANK == 0:
        dist.send(it.values(2, 3), LAST, it.group, tag=5)
    elif RANK == LAST:
        source = dist.recv(out, None, it.group, tag=5)
    return out, source


@call
def isend_and_irecv_out_of_order(it):
    short, long = it.zeros(3), it.zeros(100_000)
    works = [dist.irecv(long, BEFORE, it.group, tag=2), dist.irecv(short, BEFORE, it.group, tag=1)]
    works += [dist.isend(it.values(n), NEXT, it.group, tag) for tag, n in ((1, 3), (2, 100_000))]
    assert all(work.wait() for work in works)
    return short, long


@call
def batch_isend_irecv(it):
    sending = dist.P2POp(dist.isend, it.values(4), NEXT, it.group)
    receiving = dist.P2POp(dist.irecv, out := it.zeros(4), BEFORE, it.group)
    assert all(work.wait() for work in dist.batch_isend_irecv([receiving, sending]))
    return out


@call
def futures(it):
    work = dist.all_reduce(it.values(5), group=it.group, async_op=True)
    doubled = work.get_future().then(lambda future: future.value()[0] * 2).wait()
    assert work.wait()
    assert work.is_completed()
    return doubled, work.result()


@call
def functional_collectives(it):
    x, group = it.values(2 * SIZE, 3), it.group or dist.group.WORLD
    results = [
        functional.all_reduce(x, "sum", group),
        functional.broadcast(x, LAST, group),
        functional.all_gather_tensor(x, 1, group),
        functional.reduce_scatter_tensor(x, "sum", 0, group),
        functional.all_to_all_single(x, None, None, group),
        *functional.all_reduce_coalesced([x, x + 1], "max", group),
    ]
    return [each + 0 for each in results]


@pytest.mark.parametrize("async_op", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("function", CALLS)
def test_a_call_gives_what_gloo_gives(gloo, device, function, dtype, async_op):
    expected = function(on(gloo, "cpu", dtype, async_op))
    found = function(on(None, device, dtype, async_op))
    assert_close(found, expected, rtol=0, atol=0, check_device=False)


@pytest.mark.parametrize("op", ["SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"])
def test_an_op_gives_what_gloo_gives(gloo, device, op):
    both = [on(gloo, "cpu", torch.int32), on(None, device, torch.int32)]
    tensors = [it.values(50) for it in both]
    for it, x in zip(both, tensors, strict=True):
        it.run(dist.all_reduce, x, getattr(ReduceOp, op))
    assert_close(*tensors, check_device=False)


def objects(group):
    mine = {"rank": RANK, "text": "é" * RANK}
    everyones, at_root, piece, shared, got = [None] * SIZE, [None] * SIZE, [None], [mine, 1], [None]
    dist.all_gather_object(everyones, mine, group)
    dist.gather_object(mine, at_root if RANK == LAST else None, LAST, group)
    dist.scatter_object_list(piece, everyones[::-1], LAST, group)
    dist.broadcast_object_list(shared, LAST, group)
    if RANK == 0:
        dist.send_object_list([mine], LAST, group)
    elif RANK == LAST:
        assert dist.recv_object_list(got, 0, group) == 0
    return everyones, at_root, piece, shared, got


def test_objects_arrive_as_on_gloo(gloo):
    assert objects(None) == objects(gloo)


def test_a_sparse_sum_is_gloos(gloo, device):
    tensors = [(on(None, each).values(6, 2) // 4).to_sparse(1) for each in ("cpu", device)]
    for x, group in zip(tensors, (gloo, None), strict=True):
        dist.all_reduce(x, group=group, async_op=True).wait()
    assert_close(*(x.to_dense() for x in tensors), check_device=False)


def test_what_gloo_lacks_follows_its_definition(gloo, device):
    it, ranks = on(None, device), range(SIZE)
    total = sum(it.values(6, rank=n) for n in ranks)
    it.run(dist.all_reduce, x := it.values(6), ReduceOp.AVG)
    assert_close(x, total / SIZE)
    it.run(dist.all_reduce, x := it.values(6), dist._make_nccl_premul_sum(0.25))
    assert_close(x, total / 4)

    it.run(dist.all_gather, outs := [it.zeros(n, 2) for n in ranks], it.values(RANK, 2))
    assert_close(outs, [it.values(n, 2, rank=n) for n in ranks])
    it.run(dist.reduce_scatter, out := it.zeros(RANK + 1), [it.values(n + 1) for n in ranks])
    assert_close(out, sum(it.values(RANK + 1, rank=n) for n in ranks))
    outs = [it.zeros(rows(n, RANK)) for n in ranks]
    it.run(dist.all_to_all, outs, [it.values(rows(RANK, n)) for n in ranks])
    assert_close(outs, [it.values(rows(n, RANK), rank=n) for n in ranks])

    it.run(dist.broadcast, x := it.values(6).to(torch.float8_e4m3fn), LAST)
    assert_close(x.float(), it.values(6, rank=LAST))
    received = dist.irecv(it.zeros(3, 2).T, BEFORE).get_future()
    dist.send(it.values(2, 3), NEXT)
    assert_close(received.wait(), [it.values(2, 3, rank=BEFORE)])


def test_a_subgroup_is_made_by_its_members_alone(gloo, device):
    members = sorted({SIZE - 2, LAST})
    groups = [dist.new_group(members, backend=name) for name in ("gloo", None)]
    if RANK in members:
        found = [broadcast(on(groups[0], "cpu")), broadcast(on(groups[1], device))]
        assert_close(*found, check_device=False)
        assert dist.get_backend(groups[1]) == "hetps"
        with pytest.raises(hetps.MismatchError, match=rf"in the group of ranks \{members}"):
            dist.all_reduce(torch.zeros(RANK + 1), group=groups[1])
        dist.destroy_process_group(groups[1])


def test_one_rank_may_block_where_another_does_not(gloo):
    work = dist.all_reduce(x := torch.ones(3), async_op=RANK == 0)
    assert not work or work.wait()
    assert x.tolist() == [SIZE] * 3


def test_an_asynchronous_call_returns_before_the_others_have_made_it(gloo):
    if RANK == LAST:
        dist.recv(torch.zeros(1), 0)
    work = dist.all_reduce(x := torch.ones(1), async_op=True)
    if RANK == 0:
        with pytest.raises(hetps.PeerTimeoutError, match=f"all_reduce.* for .*rank {LAST} on"):
            work.wait(timedelta(seconds=0.2))
        assert not work.is_completed()
        dist.send(torch.zeros(1), LAST)
    assert work.wait()
    assert x.item() == SIZE


def test_a_callback_may_wait_for_a_call_of_its_own(gloo):
    """As PowerSGD's hook for DDP does."""

    def again(future):
        return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()[0]

    time.sleep(0.02 * RANK)
    future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again)
    assert future.wait().item() == SIZE**2


def test_a_rank_that_skips_a_call_is_named(gloo):
    with pytest.raises(hetps.MismatchError, match=rf"rank {LAST}: barrier"):
        dist.barrier() if RANK == LAST else dist.all_reduce(torch.ones(2))
    future = dist.all_reduce(torch.ones(1 + (RANK == LAST)), async_op=True).get_future()
    with pytest.raises(RuntimeError, match=rf"rank {LAST}: all_reduce.* shape \(2,\)"):
        future.wait()


def test_bad_arguments_are_refused(gloo):
    with pytest.raises(hetps.HetpsError, match="one item for each"):
        dist.all_gather([torch.zeros(1)] * (SIZE + 1), torch.zeros(1))
    with pytest.raises(hetps.HetpsError, match="pass input_split_sizes"):
        dist.all_to_all_single(torch.zeros(1, SIZE), torch.zeros(1, SIZE))
    with pytest.raises(hetps.HetpsError, match="started already"):
        hetps.torch.init_process_group()
