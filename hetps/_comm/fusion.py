"""Reduces many arrays in few calls, by packing the small ones into buckets."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from hetps._comm.algorithms.reductions import reduction
from hetps._comm.call import Call
from hetps._comm.dispatcher import Dispatcher
from hetps._comm.operands import builtin, form_of, like, op_name, view_out
from hetps._core.devices import Array, Device, device_of, overlapping_pairs, view, view_key
from hetps._core.errors import HetpsError

_Reduce = Callable[[Array, Array], object]

_NAME = "all_reduce_many"


def all_reduce_many(
    dispatcher: Dispatcher, reduce: _Reduce, arrays: Any, op: str, out: Any, bucket_bytes: int
) -> Any:
    """Implements `Communicator.all_reduce_many`. `reduce(x, out)` all-reduces one bucket."""
    dispatcher.take_turn()  # An earlier call may still be writing the inputs.
    op, bucket_bytes = op_name(op), builtin(bucket_bytes)
    try:
        keys, sources, targets = _views(arrays, op, out)
        if not isinstance(bucket_bytes, int) or bucket_bytes < 0:
            raise HetpsError(f"bucket_bytes must be a whole number from 0 up, not {bucket_bytes!r}")
        forms = ", ".join(f"{key!r}: {form_of(x)}" for key, x in zip(keys, sources, strict=True))
        ties = ""
        if out is not None:
            sources, targets, ties = _without_aliases(keys, sources, targets)
        # Ranks must agree on the ties: one array cannot take two different sums.
        call = Call(f"{_NAME}({op=}, {bucket_bytes=}) of {{{forms}}}{ties}")
    except HetpsError as problem:
        call = Call(_NAME, problem=str(problem))
    dispatcher.insist(call, _NAME)

    for bucket in _buckets(sources, bucket_bytes):
        if len(bucket) == 1:
            reduce(sources[bucket[0]], targets[bucket[0]])
            continue
        device, start = device_of(sources[bucket[0]]), 0
        with device.current():
            packed = np.concatenate([sources[index] for index in bucket], axis=None)
            reduce(packed, packed)
            for target in (targets[index] for index in bucket):
                target[...] = packed[start : (start := start + target.size)].reshape(target.shape)
            dispatcher.settle(device)
    if out is not None:
        return out
    results = {key: like(arrays[key], target) for key, target in zip(keys, targets, strict=True)}
    if isinstance(arrays, Mapping):
        return {key: results[key] for key in arrays}
    return list(results.values())


def _keys(what: str, arrays: object) -> list[Any]:
    if isinstance(arrays, Mapping):
        # Sorted, so that ranks may have filled their dicts in any order.
        return sorted(map(builtin, arrays), key=repr)
    if isinstance(arrays, list | tuple):
        return list(range(len(arrays)))
    raise HetpsError(f"{what} must be a list or a dict of arrays, not {type(arrays).__name__}")


def _views(arrays: Any, op: str, out: Any) -> tuple[list[Any], list[Array], list[Array]]:
    keys, sources, targets = _keys("the first argument", arrays), [], []
    if out is not None and _keys("out", out) != keys:
        raise HetpsError("out must have the same length, or the same keys, as the arrays")
    for key in keys:
        try:
            sources.append(source := view(arrays[key]))
            reduction(op, source.dtype)
            if out is None:
                targets.append(device_of(source).empty(source.shape, source.dtype))
            else:
                targets.append(view_out(out[key], form_of(source)))
        except HetpsError as error:
            raise HetpsError(f"array {key!r}: {error}") from None
    return keys, sources, targets


def _without_aliases(
    keys: list[Any], sources: list[Array], targets: list[Array]
) -> tuple[list[Array], list[Array], str]:
    """Inputs and outputs that may be reduced in any order, and the ties among them, in words.

    Keys are tied if they have the same input and the same output. Only the first is kept.
    """
    firsts: dict[object, int] = {}
    ties, apart = "", []
    for n, (source, target) in enumerate(zip(sources, targets, strict=True)):
        views = (view_key(source), view_key(target))
        first = firsts.setdefault(views if source.size else n, n)
        if first != n:
            ties += f", with {keys[n]!r} tied to {keys[first]!r}"
        elif views[0] != views[1]:
            apart.append(n)
    kept, sources = list(firsts.values()), list(sources)
    owners, overwritten = kept + apart, set()
    for a, b in overlapping_pairs([targets[n] for n in kept] + [sources[n] for n in apart]):
        if b < len(kept):
            raise HetpsError(
                f"out[{keys[owners[a]]!r}] and out[{keys[owners[b]]!r}] share memory, which cannot "
                "hold both results; leave one of them out, or pass no out"
            )
        if a < len(kept) and owners[a] != owners[b]:
            overwritten.add(owners[b])
    for n in overwritten:
        with device_of(sources[n]).current():
            sources[n] = sources[n].copy()
    return [sources[n] for n in kept], [targets[n] for n in kept], ties


def _buckets(arrays: Sequence[Array], bucket_bytes: int) -> Iterator[list[int]]:
    """Groups the indices of arrays that have one dtype and device.

    An array that would fill a good part of a bucket goes alone: copying it twice would cost more
    than a call of its own.
    """
    filling: dict[tuple[np.dtype[Any], Device], tuple[list[int], int]] = {}
    for index, array in enumerate(arrays):
        if array.nbytes > bucket_bytes // 16:
            yield [index]
            continue
        bucket, nbytes = filling.get(kind := (array.dtype, device_of(array)), ([], 0))
        if nbytes + array.nbytes > bucket_bytes:
            yield bucket
            bucket, nbytes = [], 0
        bucket.append(index)
        filling[kind] = (bucket, nbytes + array.nbytes)
    yield from (bucket for bucket, _ in filling.values())
