"""Which worker gets which samples."""

from hypothesis import given
from hypothesis import strategies as st

from hetps._data.sampler import Sampler

import reference


@given(st.integers(1, 60), st.lists(st.integers(1, 12), min_size=1, max_size=4), st.booleans())
def test_every_sample_is_drawn_once_per_epoch(size, batch_sizes, shuffle):
    sampler, expected = (
        Sampler(size, batch_sizes, shuffle, seed=3),
        reference.rounds(size, batch_sizes),
    )
    for epoch in range(2):
        drawn = []
        for p in range(
            epoch * sampler.rounds_per_epoch + 1, (epoch + 1) * sampler.rounds_per_epoch + 1
        ):
            for worker, in_order in enumerate(next(expected)):
                rows = sampler.rows(worker, p)
                assert len(rows) == len(in_order) == sampler.size(worker, p)
                assert shuffle or (rows == in_order).all()
                drawn += rows.tolist()
        assert sorted(drawn) == list(range(size))


def test_the_shuffle_follows_the_seed_and_the_epoch():
    orders = [
        Sampler(50, [50], True, seed).rows(0, p).tolist()
        for seed, p in [(0, 1), (0, 1), (0, 2), (1, 1)]
    ]
    assert orders[0] == orders[1]
    assert orders[0] not in orders[2:]


@given(st.integers(1, 30), st.booleans(), st.data())
def test_samplers_that_take_over_from_each_other_draw_each_sample_once(samples, shuffle, data):
    drawn, after, done = [], None, 0
    for is_last in (False, False, False, True):
        sizes = data.draw(st.lists(st.integers(1, 9), min_size=1, max_size=3))
        sampler = Sampler(samples, sizes, shuffle, 0, after)
        last = sampler.last_round(epochs=3)
        ends = [last if is_last else data.draw(st.integers(done, last)) for _ in sizes]
        for number, end in enumerate(ends):
            drawn += [row for p in range(done + 1, end + 1) for row in sampler.rows(number, p)]
        after, done = (sampler, ends), max(ends)
    assert sorted(drawn) == sorted([*range(samples)] * 3)
