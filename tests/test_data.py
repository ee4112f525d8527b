import gzip
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hetps._data import idx, samples
from hetps._data.dealer import Dealer
from hetps._errors import InputError
from hetps._job.spec import Data

import reference

IMAGES = np.arange(3 * 2 * 2, dtype=np.uint8).reshape(3, 2, 2) * 23
LABELS = np.array([2, 0, 1], np.uint8)


@given(st.integers(1, 60), st.lists(st.integers(1, 12), min_size=1, max_size=4), st.booleans())
def test_every_sample_is_dealt_once_per_epoch(size, batch_sizes, shuffle):
    dealer, expected = (
        Dealer(size, batch_sizes, shuffle, seed=3),
        reference.rounds(size, batch_sizes),
    )
    for epoch in range(2):
        dealt = []
        for p in range(
            epoch * dealer.rounds_per_epoch + 1, (epoch + 1) * dealer.rounds_per_epoch + 1
        ):
            for worker, in_order in enumerate(next(expected)):
                rows = dealer.rows(worker, p)
                assert len(rows) == len(in_order) == dealer.size(worker, p)
                assert shuffle or (rows == in_order).all()
                dealt += rows.tolist()
        assert sorted(dealt) == list(range(size))


def test_the_shuffle_follows_the_seed_and_the_epoch():
    orders = [
        Dealer(50, [50], True, seed).rows(0, p).tolist()
        for seed, p in [(0, 1), (0, 1), (0, 2), (1, 1)]
    ]
    assert orders[0] == orders[1]
    assert orders[0] not in orders[2:]


def test_the_digits_are_split_without_loss():
    digits = samples.load(Data(name="digits"))
    assert (len(digits.train), len(digits.test)) == (1438, 359)
    assert digits.train.inputs(slice(None), np.float32).max() == 1


def write_idx(folder, pack=bytes, suffix=""):
    for split in ("train", "t10k"):
        for stem, array in [("images-idx3", IMAGES), ("labels-idx1", LABELS)]:
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{stem}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_read_whether_packed_or_not(tmp_path, pack, suffix):
    write_idx(tmp_path, pack, suffix)
    train = samples.load(Data(name="mnist", path=str(tmp_path))).train
    assert (train.inputs(slice(None), np.float64) == IMAGES[:, None] / 255).all()
    assert train.y.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda whole: whole[:-1],
        lambda whole: whole[:6],
        lambda whole: b"<html>404",
        lambda whole: gzip.compress(whole)[:-9],
        lambda whole: whole[:4] + b"\xff" * 4 + whole[8:],
    ],
)
def test_a_damaged_idx_file_is_named(tmp_path, spoil):
    write_idx(tmp_path, spoil)
    with pytest.raises(InputError, match=r"train-images-idx3-ubyte.*Download it again"):
        samples.load(Data(name="mnist", path=str(tmp_path)))


def test_debians_folder_is_used_and_its_package_is_suggested(tmp_path, monkeypatch):
    monkeypatch.setattr(idx, "DEBIAN_FOLDER", tmp_path)
    with pytest.raises(InputError, match="package dataset-fashion-mnist"):
        samples.load(Data(name="fashion-mnist"))
    (tmp_path / "fashion-mnist").mkdir()
    write_idx(tmp_path / "fashion-mnist")
    assert len(samples.load(Data(name="fashion-mnist")).test) == 3


@pytest.mark.parametrize("y", [LABELS, LABELS.astype(float), LABELS[:, None]])
def test_npz_scales_bytes_and_leaves_floats_alone(tmp_path, y):
    np.savez(tmp_path / "a.npz", x=IMAGES, y=y)
    np.savez(tmp_path / "b.npz", x=IMAGES.astype(np.float32), y=y)
    data = samples.load(Data(train=str(tmp_path / "a.npz"), test=str(tmp_path / "b.npz")))
    assert (data.train.inputs(slice(None), np.float64) == IMAGES / 255).all()
    assert (data.test.inputs(slice(None), np.float64) == IMAGES).all()
    assert data.train.y.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "y": LABELS}, "holds images, y"),
        ({"x": IMAGES, "y": LABELS[:2]}, "3 samples and 2 labels"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "at least one sample"),
        ({"x": IMAGES, "y": LABELS / 2}, "whole class number"),
        ({"x": np.array([0, np.nan, 1]), "y": LABELS}, "sample 1 holds NaN"),
        ({"x": np.array(["a", "b", "c"]), "y": LABELS}, "row of numbers"),
        ({"x": np.array([{}, {}, {}]), "y": LABELS}, "cannot read the arrays"),
        (None, "not an .npz file"),
    ],
)
def test_a_malformed_npz_is_refused(tmp_path, arrays, message):
    path = tmp_path / "a.npz"
    if arrays:
        np.savez(path, **arrays)
    else:
        path.write_text("x,y")
    with pytest.raises(InputError, match=message):
        samples.load(Data(train=str(path)))
