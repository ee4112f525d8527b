"""Reading, labelling and augmenting samples."""

import gzip
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from hetps._core.errors import InputError
from hetps._data import idx
from hetps._data.dataset import load_dataset
from hetps._data.loader import Loader
from hetps._formats.job import DataConfig, Job, ModelConfig, TrainConfig

IMAGES = np.arange(3 * 2 * 2, dtype=np.uint8).reshape(3, 2, 2) * 23
LABELS = np.array([2, 0, 1], np.uint8)


def load(data, seed=0):
    return load_dataset(
        Job(model=ModelConfig(dtype="float64"), data=data, train=TrainConfig(seed=seed), worker=())
    )


def whole(split, minibatch=0):
    return split.batch(np.arange(len(split)), minibatch).inputs[0]


def test_the_digits_are_split_without_loss():
    digits = load(DataConfig(name="digits"))
    assert (len(digits.train), len(digits.test)) == (1438, 359)
    assert whole(digits.train).max() == 1


def write_idx(folder, pack=bytes, suffix=""):
    for split in ("train", "t10k"):
        for stem, array in [("images-idx3", IMAGES), ("labels-idx1", LABELS)]:
            header = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape)
            (folder / f"{split}-{stem}-ubyte{suffix}").write_bytes(pack(header + array.tobytes()))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_files_are_read_whether_packed_or_not(tmp_path, pack, suffix):
    write_idx(tmp_path, pack, suffix)
    train = load(DataConfig(name="mnist", path=str(tmp_path))).train
    assert (whole(train) == IMAGES[:, None] / 255).all()
    assert train.samples.y.tolist() == [2, 0, 1]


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
        load(DataConfig(name="mnist", path=str(tmp_path)))


def test_debians_folder_is_used_and_its_package_is_suggested(tmp_path, monkeypatch):
    monkeypatch.setattr(idx, "DEBIAN_FOLDER", tmp_path)
    with pytest.raises(InputError, match="package dataset-fashion-mnist"):
        load(DataConfig(name="fashion-mnist"))
    (tmp_path / "fashion-mnist").mkdir()
    write_idx(tmp_path / "fashion-mnist")
    assert len(load(DataConfig(name="fashion-mnist")).test) == 3


@pytest.mark.parametrize("y", [LABELS, LABELS.astype(float), LABELS[:, None]])
def test_npz_scales_bytes_and_leaves_floats_alone(tmp_path, y):
    np.savez(tmp_path / "a.npz", x=IMAGES, y=y)
    np.savez(tmp_path / "b.npz", x=IMAGES.astype(np.float32), y=y)
    data = load(DataConfig(train=str(tmp_path / "a.npz"), test=str(tmp_path / "b.npz")))
    assert (whole(data.train) == IMAGES / 255).all()
    assert (whole(data.test) == IMAGES).all()
    assert data.train.samples.y.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": IMAGES, "y": LABELS}, "holds images, y"),
        ({"x": IMAGES, "y": LABELS[:2]}, "3 samples and 2 labels"),
        ({"x": IMAGES[:0], "y": LABELS[:0]}, "at least one sample"),
        ({"x": IMAGES, "y": LABELS / 2}, "whole class number"),
        ({"x": np.array([0, np.nan, 1]), "y": LABELS}, "sample 1 holds NaN"),
        ({"x": np.array(["a", "b", "c"]), "y": LABELS}, "row of numbers"),
        ({"x": IMAGES[:, :0], "y": LABELS}, "row of numbers"),
        ({"x": IMAGES, "X": IMAGES, "y": LABELS}, "'x.npy' and 'X.npy' are one name"),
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
        load(DataConfig(train=str(path)))


@pytest.mark.parametrize(
    ("name", "stems", "labels"),
    [
        ("cifar-10", [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"], [7]),
        ("cifar-100", ["train", "test"], [3, 77]),
    ],
)
def test_cifar_is_read_from_its_binary_files(tmp_path, name, stems, labels):
    folder = tmp_path / ("cifar-10-batches-bin" if name == "cifar-10" else "")
    folder.mkdir(exist_ok=True)
    red, green, blue = bytes(range(256)) * 4, bytes(1024), b"\xff" * 1024
    for stem in stems:
        (folder / f"{stem}.bin").write_bytes((bytes(labels) + red + green + blue) * 2)
    data = load(DataConfig(name=name, path=str(tmp_path)))
    assert (len(data.train), data.test.samples.y.tolist()) == (2 * len(stems) - 2, labels[-1:] * 2)
    assert (whole(data.test)[1, :, 1, 2] * 255).tolist() == [34, 0, 255]
    plain = folder / f"{stems[-1]}.bin"
    plain.rename(f"{plain}.GZ").write_bytes(gzip.compress(bytes(labels) + blue * 3))
    assert whole(load(DataConfig(name=name, path=str(tmp_path))).test).min() == 1
    (folder / f"{stems[0]}.bin").write_bytes(b"cut short")
    with pytest.raises(InputError, match=r"not whole records.*binary version"):
        load(DataConfig(name=name, path=str(tmp_path)))


def test_npy_files_stay_on_disk(tmp_path):
    # A sparse file of 400 GB, of which only two rows are ever touched.
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (100_000, 1_000_000))
    x[-1, -1] = 5
    np.save(tmp_path / "y.npy", np.arange(100_000) % 7)
    (inputs,), targets = load(DataConfig(train=str(tmp_path))).train.batch(np.array([99_999, 3]))
    assert (inputs[:, -1].tolist(), targets.tolist()) == ([5, 0], [99_999 % 7, 3])
    (tmp_path / "x.npy").unlink()
    with pytest.raises(InputError, match=r"x\.npy.*numpy\.save"):
        load(DataConfig(train=str(tmp_path)))


def test_a_folder_of_images_as_people_have_them(tmp_path):
    images = {
        "train/cat/a.JPEG": Image.new("RGB", (40, 20), (255, 255, 255)),
        "train/cat/more/b.png": Image.new("L", (9, 9), 51),
        "train/dog/c.png": Image.new("RGBA", (20, 50), (255, 0, 0, 255)),
        "train/dog/d.png": Image.fromarray(np.full((9, 9), 0x6600, np.uint16)),
        "test/dog/e.bmp": Image.new("RGB", (8, 8)),
    }
    for name, image in images.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        image.save(tmp_path / name)
    for litter in ("train/.DS_Store", "train/cat/._a.JPEG", "train/dog/Thumbs.db", "train/README"):
        (tmp_path / litter).write_text("?")
    settings = DataConfig(
        train=str(tmp_path / "train"), test=str(tmp_path / "test"), image_size=6, crop=1
    )
    data = load(settings)
    assert (data.train.samples.y.tolist(), data.test.samples.y.tolist()) == ([0, 0, 1, 1], [1])
    colours = np.array([[1, 1, 1], [0.2] * 3, [1, 0, 0], [0.4] * 3])[:, :, None, None]
    np.testing.assert_allclose(whole(data.train, 1), np.broadcast_to(colours, (4, 3, 6, 6)))
    (tmp_path / "train/dog/c.png").write_text("<html>")
    with pytest.raises(InputError, match=r"cannot read the image .*c\.png"):
        whole(data.train)


def write_images(folder, *names):
    for name in names:
        (folder / name).mkdir(parents=True)
        Image.new("L", (2, 2)).save(folder / name / "a.png")
    return str(folder)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("P", "a.gif"),
        ("LA", "a.png"),
        ("CMYK", "a.tif"),
        ("I", "a.pgm"),
        ("L", "a.pgm.gz"),
        ("RGB", "a.jfif"),
    ],
)
def test_an_image_has_its_colour_in_any_mode(tmp_path, mode, name):
    grey = Image.new("L", (8, 12), 102).convert(mode)
    (path := tmp_path / "cat" / name).parent.mkdir()
    plain = path.with_name(name.removesuffix(".gz"))
    (Image.new("I", (8, 12), 102 * 257) if mode == "I" else grey).save(plain)
    if plain != path:
        plain.rename(path).write_bytes(gzip.compress(path.read_bytes()))
    np.testing.assert_allclose(
        whole(load(DataConfig(train=str(tmp_path), image_size=4)).train), 0.4
    )


def test_images_that_would_be_misread_are_refused(tmp_path):
    with pytest.raises(InputError, match="test and train, which are splits and not classes"):
        load(DataConfig(train=write_images(tmp_path, "train/cat", "test/cat")))
    data = load(DataConfig(train=f"{tmp_path}/train"))
    for mode, kind, message in [("F", "TIFF", "no known range"), ("L", "EPS", "no known format")]:
        Image.new(mode, (2, 2)).save(tmp_path / "train/cat/a.png", kind)
        with pytest.raises(InputError, match=message):
            whole(data.train)


def test_folders_named_by_numerals_are_in_the_order_of_those(tmp_path):
    train, test = write_images(tmp_path / "a", "1", "2", "10"), write_images(tmp_path / "b", "10")
    assert load(DataConfig(train=train, test=test)).test.samples.y.tolist() == [2]


def labelled(folder, train, test):
    for name, y in (("a", train), ("b", test)):
        np.savez(folder / name, X=np.ones(len(y)), Y=y)
    data = load(DataConfig(train=f"{folder}/a.npz", test=f"{folder}/b.npz"))
    return data.train.samples.y.tolist(), data.test.samples.y.tolist()


@pytest.mark.parametrize(
    ("train", "test"),
    [
        (["owl", "cat", "dog"], ["dog", "owl"]),
        ([b"\xc3\xa9mu", b"\xef\xbb\xbfcat", b"dog\r"], [" Dog", "\xe9mu"]),
        (np.array(["b", "A", "a"], ">U3"), ["a", "b"]),
        (["2", "0", "1.0"], [1, 2]),
        ([2.0, 0.0, 1.0], [" 1", "02"]),
        (["other", "3", "5"], ["5", "other"]),
        (np.eye(3)[[2, 0, 1]], np.eye(3, dtype=bool)[1:]),
        ([["2"], ["0"], ["1"]], np.eye(3, dtype=np.uint8)[1:]),
    ],
)
def test_labels_in_any_form_are_numbered_alike_for_training_and_testing(tmp_path, train, test):
    assert labelled(tmp_path, train, test) == ([2, 0, 1], [1, 2])


def test_a_numeral_is_its_number_unless_other_labels_are_names(tmp_path):
    assert labelled(tmp_path, ["10", "3"], ["3"]) == ([10, 3], [3])
    assert labelled(tmp_path, ["x", "3"], ["3"]) == ([1, 0], [0])


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        (["cat", "dog"], ["owl"], "b.npz: 'owl' is no class .* 'cat', 'dog'"),
        (["cat", "dog"], [1], "'1' is no class"),
        ([0, 1], ["1", "dog"], "'dog' is no class .* numbers"),
        (["cat", "Cat"], ["cat"], "'Cat' and 'cat'; spell them alike"),
        (["cat", " "], ["cat"], "sample 1 has no label"),
        (["1", "nan"], ["1"], "sample 1 has no label"),
        (["1", "1.5"], ["1"], "holds 1.5"),
        ([0, np.nan], [0], "holds nan"),
        ([[1, 0], [0.1, 0.9]], [0], "row 1 of y is not one-hot.*argmax"),
        ([[1, 0], [1, 1]], [0], "row 1 of y is not one-hot"),
        (np.eye(3), np.eye(2), "in 2 columns, and the training data's in 3"),
    ],
)
def test_labels_that_leave_a_doubt_are_refused(tmp_path, train, test, message):
    with pytest.raises(InputError, match=message):
        labelled(tmp_path, train, test)


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_arrays_are_read_packed_or_not_in_any_order_and_letter_case(tmp_path, pack):
    x = np.asfortranarray(IMAGES.astype(">f4"))
    np.savez_compressed(tmp_path / "a.npz", x=x, y=LABELS)
    np.save(tmp_path / "X.npy", x)
    np.save(tmp_path / "Y.npy", LABELS)
    for path in [*tmp_path.iterdir()]:
        path.rename(f"{path}.gz").write_bytes(pack(Path(f"{path}.gz").read_bytes()))
    data = load(DataConfig(train=f"{tmp_path}/a.npz.gz", test=str(tmp_path)))
    for split in (data.train, data.test):
        assert (whole(split).tolist(), split.samples.y.tolist()) == (IMAGES.tolist(), [2, 0, 1])


def test_crops_and_flips_are_seeded_windows_of_the_normalised_image(tmp_path):
    x = np.random.default_rng(0).uniform(1, 2, (60, 2, 3, 3))
    np.savez(tmp_path / "a.npz", x=x, y=np.zeros(60))
    settings = DataConfig(
        train=str(tmp_path / "a.npz"), crop=1, flip=True, mean=(1.0, 3.0), std=2.0
    )
    train = load(settings).train

    def normalised(images):
        return (images - np.array([1, 3])[:, None, None]) / 2

    assert (whole(train) == normalised(x)).all()
    padded, seen = normalised(np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])), set()
    for image, original in zip(whole(train, 5), padded, strict=True):
        (choice,) = (
            (top, left, step)
            for top in range(3)
            for left in range(3)
            for step in (1, -1)
            if (image == original[:, top : top + 3, left : left + 3][..., ::step]).all()
        )
        seen.add(choice)
    assert len(seen) > 14
    assert (train.batch(np.array([7]), 5).inputs[0] == whole(train, 5)[7]).all()
    assert (whole(train, 5) != whole(train, 6)).any()
    assert (whole(train, 5) != whole(load(settings, seed=1).train, 5)).any()


def test_a_loader_works_ahead_in_another_process_and_gives_the_same_batches(tmp_path):
    (tmp_path / "noisy.py").write_text("""
import os, random
class Noisy:
    def __len__(self): return 50
    def __getitem__(self, i): return [i, random.random()], os.getpid()
""")
    train = load(DataConfig(dataset=f"{tmp_path}/noisy.py:Noisy")).train
    loader = Loader(train, lambda p: np.arange(p, p + 2), range(1, 5), processes=1)
    for minibatch in range(1, 5):
        loader.ready(minibatch)
        ahead, direct = loader.take(minibatch), train.batch(np.arange(2) + minibatch, minibatch)
        assert (ahead.inputs[0] == direct.inputs[0]).all()
        assert ahead.targets[0] != direct.targets[0] == os.getpid()
    loader.close()


def put_image(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (2, 2)).save(path)


def test_images_behind_symbolic_links_count(tmp_path):
    for name in ("train/a/1.png", "train/b/2.png", "more/3.png", "more/deep/4.png"):
        put_image(tmp_path / name)
    (tmp_path / "train/b/linked").symlink_to(tmp_path / "more")
    (tmp_path / "train/c").symlink_to("../more/deep")
    assert load(DataConfig(train=str(tmp_path / "train"))).train.samples.y.tolist() == [
        0,
        1,
        1,
        1,
        2,
    ]


@pytest.mark.parametrize("target", [".", "..", "../..", "../../other", "link", "missing"])
def test_a_loop_of_links_or_a_link_to_nothing_is_refused(tmp_path, target):
    put_image(tmp_path / "train/a/1.png")
    (tmp_path / "other").mkdir()
    (tmp_path / "other/back").symlink_to("../train/a")
    (tmp_path / "train/a/link").symlink_to(target)
    with pytest.raises(InputError, match="train/a/link"):
        load(DataConfig(train=str(tmp_path / "train")))


@pytest.mark.parametrize("as_folders", [True, False])
def test_a_class_name_is_the_same_however_its_accents_are_stored(tmp_path, as_folders):
    splits = {"train": ["caf\u00e9", "cafe\u0301", "tea"], "test": ["cafe\u0301", "tea"]}
    for split, names in splits.items():
        np.savez(tmp_path / split, x=np.ones(len(names)), y=names)
        for name in names:
            put_image(tmp_path / split / name / "1.png")
    data = load(
        DataConfig(**{name: f"{tmp_path / name}{'' if as_folders else '.npz'}" for name in splits})
    )
    assert (data.train.samples.y.tolist(), data.test.samples.y.tolist()) == ([0, 0, 1], [0, 1])
