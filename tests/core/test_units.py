"""Quantities with units."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._core.units import Bytes, Flops, Rate, Seconds


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Bytes, "12 GiB", 12 * 2**30),
        (Bytes, "12gb", 12e9),
        (Rate, "56 Gbit/s", 7e9),
        (Rate, "56 Gb/s", 7e9),
        (Rate, "56 GB/s", 56e9),
        (Rate, "1gbps", 125e6),
        (Flops, " 14.9\N{NO-BREAK SPACE}tflops ", 14.9e12),
        (Flops, "2e3 GFLOP/s", 2e12),
        (Seconds, ".5 \N{GREEK SMALL LETTER MU}s", 5e-7),
        (Seconds, "0 ms", 0),
    ],
)
def test_quantities_are_read_as_people_write_them(kind, text, value):
    assert kind.parse(text) == pytest.approx(value)


@given(st.sampled_from([Bytes, Rate, Flops, Seconds]), st.floats(1, 1e20))
def test_a_quantity_reads_back_as_it_was_written(kind, value):
    assert kind.parse(str(kind(value))) == pytest.approx(value, rel=1e-3)
