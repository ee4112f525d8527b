"""What every reader owes: files as people save them, limits, and one InputError for the rest."""

import gzip
import io
import json
import pickle
import re
import struct
import tomllib
import tracemalloc
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from hetps._bench import comparison, reading
from hetps._comm import tuning
from hetps._core.errors import InputError
from hetps._data.dataset import sources
from hetps._formats import cluster_file, toml
from hetps._formats.job import DataConfig, ModelConfig
from hetps._model.build import build_model, check_init
from hetps._sweep import grid
from hetps._sweep.sweep import Sweep
from hetps._train import job_file

from support import FORMATS, SIZES, START, X, scratch

JOB, CLUSTER = FORMATS / "run-1/job.toml", FORMATS / "cluster-1.toml"
EXAMPLES = 60


def in_other_case(text):
    return re.sub(r"(?m)^\[.*\]$|\w+(?= = )", lambda key: key[0].swapcase(), text).encode()


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("cp1252"),
        lambda text: gzip.compress(text.encode("utf-8-sig")),
        in_other_case,
    ],
    ids=["bom", "powershell", "old", "gzip", "case"],
)
@pytest.mark.parametrize(("load", "sample"), [(job_file.load, JOB), (cluster_file.load, CLUSTER)])
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, load, sample, save):
    text = "# café\n" + sample.read_text()
    (tmp_path / "clean").write_bytes(text.encode())
    (tmp_path / "saved").write_bytes(save(text))
    assert load(tmp_path / "saved") == load(tmp_path / "clean")


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def npy(array):
    return written(lambda file: np.save(file, array))


def npz(x, y):
    def write(file):
        with zipfile.ZipFile(file, "w") as archive:
            archive.writestr(zipfile.ZipInfo("x.npy"), x, zipfile.ZIP_DEFLATED)
            archive.writestr(zipfile.ZipInfo("y.npy"), y)

    return written(write)


def idx(*shape):
    return struct.pack(f">HBB{len(shape)}I", 0, 8, len(shape), *shape)


def image(kind):
    return written(lambda file: Image.linear_gradient("L").resize((6, 4)).save(file, kind))


SAMPLES, LABELS = npy(np.ones((2, 3), "f4")), npy(np.array(["cat", "dog"]))


def read_data(**keys):
    for source in sources(DataConfig(image_size=4, **keys)):
        source.fetch(np.arange(1), (0,))


def read_npy(path):
    for name, content in (("x.npy", SAMPLES), ("y.npy", LABELS)):
        if name != path.name:
            path.with_name(name).write_bytes(content)
    read_data(train=str(path.parent))


def read_idx(path):
    for split in ("train", "t10k"):
        path.with_name(f"{split}-images-idx3-ubyte").write_bytes(path.read_bytes())
        path.with_name(f"{split}-labels-idx1-ubyte").write_bytes(idx(2) + bytes(2))
    read_data(name="mnist", path=str(path.parent))


def read_cifar(path):
    path.with_name("test.bin").symlink_to(path)
    read_data(name="cifar-100", path=str(path.parent))


def read_benchmark(path):
    (results,) = reading.read(path).benchmarks
    name = comparison.choose(results, None)
    assert all(pair.speed > 0 for pair in comparison.pairs(results, name, results, name))


def read_weights(path):
    check_init(build_model(ModelConfig(name="mlp", sizes=tuple(SIZES)), 0, [X]), str(path))


def read_tuning(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HETPS_TUNING", str(path))
        tuning.table_of(tuning.load(), "MPICH 5.0.2; hosts x ranks: 4 x 1; MPI messages")


def read_image(path):
    read_data(train=str(path.parent.parent))


TABLE = b"""# Collective test starting: all_reduce_perf
#  Rank 0 Pid 1 on a device 0
# size count type redop root time algbw busbw #wrong
0: 8 2 float sum -1a:1:1 [0] NCCL INFO
0: 1.5 0.1 0.1 0
# OSU MPI Allreduce Latency Test
# Size Avg Latency(us)
4 1.25
8 1.50
"""
# By the name of a file: its reader, and a sound sample.
READERS = {
    "job.toml": (job_file.load, JOB.read_bytes()),
    "job.toml.gz": (job_file.load, gzip.compress(JOB.read_bytes(), mtime=0)),
    "cluster.toml": (cluster_file.load, CLUSTER.read_bytes()),
    "bench.json": (read_benchmark, (FORMATS / "benchmark-1.json").read_bytes()),
    "bench.txt": (read_benchmark, TABLE),
    "tuning.json": (read_tuning, (FORMATS / "tuning-1.json").read_bytes()),
    "sweep.json": (lambda p: Sweep.open(p.parent), (FORMATS / "sweep-1/sweep.json").read_bytes()),
    "a.npz": (lambda path: read_data(train=str(path)), npz(SAMPLES, LABELS)),
    "x.npy": (read_npy, SAMPLES),
    "y.npy": (read_npy, LABELS),
    "idx": (read_idx, idx(2, 2, 2) + bytes(8)),
    "train.bin": (read_cifar, bytes(3074)),
    "a.safetensors": (read_weights, safetensors.numpy.save(START)),
    "cat/a.png": (read_image, image("PNG")),
    "cat/a.jpg": (read_image, image("JPEG")),
}


def read(name, content):
    with scratch() as folder:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
        READERS[name][0](folder / name)


def npy_claiming(*shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return written(lambda file: np.lib.format.write_array_header_1_0(file, header))


def png_claiming(side):
    chunk = b"IHDR" + struct.pack(">II5B", side, side, 8, 0, 0, 0, 0)
    return image("PNG")[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + image("PNG")[33:]


def safetensors_claiming(nbytes):
    header = json.dumps({"w": {"dtype": "U8", "shape": [nbytes], "data_offsets": [0, nbytes]}})
    return struct.pack("<Q", len(header)) + header.encode()


# A gzip file may be many members in a row, so this is 10 GiB of zeros in 10 MB.
BOMB = gzip.compress(bytes(1 << 20)) * 10_240
CLAIMS = [
    ("a.npz", npz(npy_claiming(2**25, 2**20), LABELS), "more than this host's"),
    ("a.npz", npz(npy_claiming(2**27), LABELS), "does not fit the shape"),
    ("a.npz", npz(b"\x93NUMPY\2\0\xff\xff\xff\xff" + bytes(1 << 20), LABELS), "array header"),
    ("a.npz", BOMB, "over 256 MiB; gunzip it"),
    ("x.npy", npy_claiming(2, 2**40), "does not fit the shape"),
    ("x.npy", gzip.compress(npy_claiming(2, 2**44)) + BOMB, "more than this host's"),
    ("x.npy", gzip.compress(SAMPLES) + BOMB, "does not fit the shape"),
    ("y.npy", npy_claiming(2**45), "more than this host's"),
    ("y.npy", npy_claiming(2**40, 0), "y must have numbers"),
    ("idx", gzip.compress(idx(2**16, 2**16, 2**16)) + BOMB, "more than this host's"),
    ("idx", gzip.compress(idx(2, 2, 2)) + BOMB, "does not fit the shape"),
    ("cat/a.png", png_claiming(2**20), "exceeds limit of 178956970 pixels"),
    ("a.safetensors", safetensors_claiming(2**40), "as a safetensors file"),
    ("a.safetensors", struct.pack("<Q", 2**40) + b"{}", "as a safetensors file"),
    ("a.safetensors", BOMB, "It is gzipped; unpack it"),
    ("job.toml", BOMB, "over 16 MiB"),
    ("tuning.json", BOMB, "over 16 MiB"),
    ("sweep.json", b"[" * 100_000, "sweep again"),
]


@pytest.mark.parametrize(("name", "content", "message"), CLAIMS, ids=[each[0] for each in CLAIMS])
def test_a_vast_claim_is_refused_in_little_memory(name, content, message):
    read(name, READERS[name][1])  # Its imports do not count.
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=message):
            read(name, content)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_nothing_is_unpickled(tmp_path):
    trap = Trap(tmp_path / "sprung")
    objects, pickled = npy(np.array([trap, trap])), pickle.dumps(trap, protocol=2)
    for name, content, message in [
        ("a.npz", npz(SAMPLES, objects), r"unpickles nothing.*astype\(str\)"),
        ("x.npy", objects, "unpickles nothing"),
        ("y.npy", objects, "unpickles nothing"),
        ("a.safetensors", pickled, "unpickles nothing"),
        ("a.npz", pickled, "not an .npz"),
        ("y.npy", pickled, "numpy.save"),
    ]:
        with pytest.raises(InputError, match=message):
            read(name, content)
    assert not trap.path.exists()
    np.load(io.BytesIO(objects), allow_pickle=True)
    assert trap.path.exists()


SNIPPETS = st.binary(max_size=4) | st.sampled_from(
    [b"-1", b"0", b"9" * 30, b"1e999", b"nan", b"null", b"\n", b'"', b"[", b"{", b"\xff" * 4]
)


@st.composite
def damaged(draw, sample):
    content = bytearray(sample)
    for _ in range(draw(st.integers(1, 3))):
        at, snippet = draw(st.integers(0, len(content))), draw(SNIPPETS)
        content[at : at + draw(st.sampled_from([len(snippet), 0, 1, 9, len(content)]))] = snippet
    return bytes(content)


@pytest.mark.parametrize("name", READERS)
def test_any_bytes_give_a_result_or_an_input_error(name):
    read(name, sample := READERS[name][1])

    @settings(max_examples=EXAMPLES)
    @given(damaged(sample) | st.binary())
    def check(content):
        with suppress(InputError):
            read(name, content)

    check()


WORDS = st.sampled_from(["cpu", "a:b", "~x", "\0", "1 GB/s", " - at `$.x`"]) | st.text(max_size=5)
VALUES = st.recursive(
    WORDS | st.integers() | st.floats() | st.booleans() | st.dates(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=4,
)


def places(tables):
    for key, value in tables.items() if isinstance(tables, dict) else enumerate(tables):
        yield tables, key
        if isinstance(value, dict | list):
            yield from places(value)


@pytest.mark.parametrize("name", ["job.toml", "cluster.toml"])
@settings(max_examples=EXAMPLES // 2)
@given(data=st.data())
def test_any_value_in_any_place_gives_a_result_or_an_input_error(name, data):
    tables = tomllib.loads(READERS[name][1].decode())
    every = [*places(tables)]
    table, key = every[data.draw(st.integers(0, len(every) - 1))]
    table[key] = data.draw(VALUES)
    with suppress(InputError):
        read(name, toml.dumps(tables).encode())


KEYS = ["sync.D", "worker.0.cuts", "Worker[0].SPLITS", "plan.hardware", "format.x", "data.train"]


@settings(max_examples=EXAMPLES)
@given(st.sampled_from(KEYS) | WORDS, st.text("[]{}=,.'\"\\\n\0\udcff~/019aeIx -", max_size=12))
def test_any_setting_gives_a_job_or_an_input_error(key, text):
    with suppress(InputError):
        grid.variants([JOB], [], [f"{key}={text}"], None)
