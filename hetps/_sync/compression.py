"""Applies a codec to the segments of a block, as they travel between a worker and its servers.

A push keeps what rounding lost, and adds it to the next: *error feedback*. A pull needs none, since
the server's own weights are never rounded.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from hetps._core.devices import (
    META,
    Array,
    Device,
    MetaArray,
    as_bytes,
    as_real,
    device_of,
    dtype_name,
    dtype_named,
    to_host,
)
from hetps._core.errors import InputError
from hetps._model.layout import Block, Segment
from hetps._sync import codecs
from hetps._sync.codecs import COMPRESS, Codec
from hetps._sync.hooks import Hook

ENCODE, DECODE = 6, 4
"""About the memory traffic of a built-in codec, in multiples of the plain buffer."""
RESIDUAL, CODEC = "residual", "codec "
"""The names of a sender's state. A codec's own keys follow the second, and then /parameter."""

# For each parameter, the shape, dtype and bytes of its arrays.
_DECODER = msgspec.msgpack.Decoder(list[list[tuple[tuple[int, ...], str, memoryview]]])


class _Part(NamedTuple):
    """A parameter, or as much of it as lies in a segment, with its codec."""

    name: str
    span: slice
    shape: tuple[int, ...]
    codec: Codec


class SegmentCodec:
    """Turns one segment's values into a *payload* of bytes on the host, and back."""

    def __init__(self, compress: str, block: Block, span: slice) -> None:
        self.size, self.dtype = span.stop - span.start, block.dtype
        self.takes_pulls = not codecs.is_users(compress)
        self._ratio = codecs.ratio(compress, block.dtype.itemsize)
        self.parts = list(_parts(codecs.factory(compress), block, span))

    def encode(self, values: Array) -> Array:
        if isinstance(values, MetaArray):
            return META.empty(round(self._ratio * values.nbytes), np.uint8)
        flat, encoded = as_real(values), []
        for _, span, shape, codec in self.parts:
            arrays = codec.encode(flat[span].reshape(shape))
            if not isinstance(arrays, list | tuple) or not all(hasattr(a, "dtype") for a in arrays):
                raise InputError(f"{COMPRESS}: encode must return a list or a tuple of arrays.")
            on_host = [np.asarray(to_host(each), order="C") for each in arrays]
            encoded.append([(a.shape, dtype_name(a.dtype), as_bytes(a).data) for a in on_host])
        return np.frombuffer(msgspec.msgpack.encode(encoded), np.uint8)

    def decode(self, payload: Array, out: Array) -> Array:
        if isinstance(payload, MetaArray):
            return out
        flat, put, encoded = as_real(out), device_of(out).put, _DECODER.decode(payload.data)
        for (name, span, _, codec), own in zip(self.parts, encoded, strict=True):
            # Copied, so that they are aligned, and the codec's to change.
            arrays = (np.frombuffer(data, dtype_named(d)).reshape(s).copy() for s, d, data in own)
            values = codec.decode(*map(put, arrays))
            if getattr(values, "size", None) != span.stop - span.start:
                raise InputError(f"{COMPRESS}: decode must return an array as large as {name}.")
            flat[span] = values.ravel()
        return out


def _parts(factory: codecs.Factory, block: Block, span: slice) -> Iterator[_Part]:
    reals = 1 + (block.dtype.kind == "c")
    for parameter, own in block.spans:
        start, stop = max(own.start, span.start), min(own.stop, span.stop)
        if start < stop:
            is_whole = stop - start == parameter.size and reals == 1
            shape = parameter.shape if is_whole else (reals * (stop - start),)
            within = slice(reals * (start - span.start), reals * (stop - span.start))
            yield _Part(parameter.name, within, shape, factory(parameter.name, shape))


class Compressor:
    """One worker's end of a block's compression: its codecs, and what they have lost so far."""

    def __init__(
        self, compress: str, block: Block, segments: Sequence[Segment], device: Device
    ) -> None:
        self._block, self._spans, self._device = block, [each.span for each in segments], device
        self._codecs = [SegmentCodec(compress, block, span) for span in self._spans]
        self.pulls = [each for each in self._codecs if each.takes_pulls]
        """The codec of each segment's snapshots, if they have one."""
        self._parts = [part for each in self._codecs for part in each.parts]
        self._feeds_back = all(getattr(p.codec, "error_feedback", True) for p in self._parts)
        self.residual: Array | None = None

    def encode(self, update: Array) -> list[Array]:
        """The payload of each segment of a push."""
        total = self._device.leased_copy(update)
        if self.residual is not None and self._feeds_back:
            total += self.residual
        payloads = [c.encode(total[s]) for c, s in zip(self._codecs, self._spans, strict=True)]
        if self._feeds_back:
            total -= self.decode(payloads)
            self.residual = total
        return payloads

    def decode(self, payloads: Sequence[Array]) -> Array:
        """The block's buffer that the servers make of a push."""
        out = self._device.lease(self._block.size, self._block.dtype)
        for codec, span, payload in zip(self._codecs, self._spans, payloads, strict=True):
            codec.decode(payload, out[span])
        return out

    def as_pulled(self, weights: Array) -> Array:
        """What a worker gets of these global weights."""
        payloads = [c.encode(weights[s]) for c, s in zip(self.pulls, self._spans, strict=False)]
        return self.decode(payloads) if payloads else weights

    def codec_state(self) -> dict[str, Array]:
        """What the codecs' `state_dict`s hold, as arrays on the host."""
        states = ((part.name, Hook(part.codec, COMPRESS).state()) for part in self._parts)
        return {f"{CODEC}{key}/{name}": each for name, own in states for key, each in own.items()}

    def load(self, residual: Array | None, codec_state: Mapping[str, Array]) -> None:
        self.residual = None if residual is None else self._device.put(residual)
        keys = [(key, *key.removeprefix(CODEC).partition("/")[::2]) for key in codec_state]
        for part in self._parts if keys else ():
            own = {slot: codec_state[key] for key, slot, name in keys if name == part.name}
            Hook(part.codec, COMPRESS).load(own, self._device)
