"""What the real CuPy and NVRTC can confirm without a GPU: make test-cuda-build"""

import ast
import ctypes
import functools
import inspect
import re
import runpy
from importlib import import_module, metadata
from pathlib import Path

import pytest

from hetps._comm.algorithms import kernels
from hetps._comm.backends.gpu import executor
from hetps._comm.backends.gpu.executor import Variant
from hetps._comm.transport import ipc
from hetps._core.devices import cuda

import gpus
from support import ROOT, python

pytestmark = pytest.mark.skipif(not gpus.HAS_CUPY, reason="needs the real CuPy")


def definitions(body, path):
    """The stand-in's public names, each with its parameters if it has any."""
    for node in body:
        if isinstance(node, ast.FunctionDef):
            called = not any(getattr(d, "id", "") == "property" for d in node.decorator_list)
            parameters = [
                a.arg for a in (*node.args.args, *node.args.kwonlyargs) if a.arg != "self"
            ]
            if node.name == "__init__":
                yield path, parameters
            elif not node.name.startswith("_"):
                yield f"{path}.{node.name}", parameters if called else []
        elif isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            yield f"{path}.{node.name}", []
            yield from definitions(node.body, f"{path}.{node.name}")
        elif isinstance(node, ast.Assign):
            names = (n.id for n in ast.walk(node.targets[0]) if isinstance(n, ast.Name))
            yield from ((f"{path}.{name}", []) for name in names if not name.startswith("_"))


def standin_api():
    for file in sorted((gpus.STANDIN / "cupy").rglob("*.py")):
        parts = file.relative_to(gpus.STANDIN).with_suffix("").parts
        module = ".".join(part for part in parts if not part.startswith("_"))
        yield from definitions(ast.parse(file.read_text()).body, module)


def real(path):
    import_module("cupy.cuda.nccl")
    return functools.reduce(getattr, path.split(".")[1:], import_module("cupy"))


def real_parameters(function):
    """CuPy's compiled functions have their signatures only in their docstrings."""
    if head := re.match(r"\s*[\w.]+\((.*?)\)( ->.*)?$", function.__doc__ or "", re.M):
        names = [part.split("=")[0].split()[-1] for part in head[1].split(",") if part.strip()]
        return [name for name in names if name not in ("self", "*")]
    return list(inspect.signature(function).parameters)


def flaw(path, parameters):
    try:
        found = real(path)
    except AttributeError:
        return f"{path} does not exist"
    theirs = real_parameters(found) if parameters else []
    if [name for name in theirs if name in parameters] != parameters:
        return f"{path} takes {theirs}, not {parameters}"
    return None


def test_all_that_the_stand_in_offers_is_in_cupy_with_the_same_arguments():
    api = list(standin_api())
    assert len(api) > 80
    assert [found for each in api if (found := flaw(*each))] == []


def test_a_wrong_name_or_argument_would_be_found():
    assert "does not exist" in flaw("cupy.cuda.nccl.NcclCommunicator.allToAll", [])
    assert "takes" in flaw("cupy.cuda.runtime.memcpyAsync", ["src", "dst"])


def test_every_name_in_the_source_is_in_cupy_or_nvml():
    """The stand-in vouches only for the lines that tests reach."""
    source = "\n".join(path.read_text() for path in (ROOT / "hetps").rglob("*.py"))
    homes = {
        r"cupy(?:\(\))?": "cupy",
        r"(?<![./\w])cuda": "cupy.cuda",
        r"(?<![./\w])runtime": "cupy.cuda.runtime",
        r"(?:self\._|(?<!\w))api": "cupy.cuda.nccl",
        r"self\._comm(?=\.(?:abort|check))": "cupy.cuda.nccl.NcclCommunicator",
    }
    paths = {
        home + tail
        for pattern, home in homes.items()
        for tail in re.findall(pattern + r"((?:\.[A-Za-z]\w*)+)", source)
    }
    assert len(paths) > 30
    assert [found for path in paths if (found := flaw(path, []))] == []
    nvml = pytest.importorskip("pynvml")
    assert all(hasattr(nvml, name) for name in re.findall(r"pynvml\.(\w+)", source))


def test_the_numpy_functions_that_get_gpu_arrays_are_in_cupy():
    names = "add concatenate divide exp isfinite log matmul maximum may_share_memory moveaxis"
    assert not any(flaw(f"cupy.{name}", []) for name in [*names.split(), "multiply", "sqrt"])
    assert not flaw("cupy.zeros_like", ["a", "shape"])
    assert not flaw("cupy.concatenate", ["tup", "axis", "dtype"])


def test_the_statuses_that_are_given_by_number_are_cudas():
    error = real("cupy.cuda.runtime.CUDARuntimeError")
    statuses = (cuda._SUCCESS, cuda._NOT_READY, ipc._OUT_OF_MEMORY)
    names = [str(error(error(status).status)).partition(":")[0] for status in statuses]
    assert names == ["cudaSuccess", "cudaErrorNotReady", "cudaErrorMemoryAllocation"]


def test_the_attribute_for_mps_is_cudas():
    header = (folder_of(13, "driver_types.h") / "driver_types.h").read_text()
    assert re.search(rf"cudaDevAttrMpsEnabled += {cuda._MPS_ENABLED},", header)


def folder_of(major, name):
    package = "nvidia-cuda-" + ("runtime" if name.endswith(".h") else "nvrtc")
    files = metadata.files(package + "-cu12" * (major == 12))
    return next(Path(file.locate()).parent for file in files if file.name == name)


def compile_for(major, architecture, source):
    """The PTX, and what ptxas says. CuPy is built for one version of NVRTC, so this calls C."""
    folder = folder_of(major, f"libnvrtc.so.{major}")
    ctypes.CDLL(next(folder.glob("libnvrtc-builtins.so.*")))
    nvrtc, program = ctypes.CDLL(folder / f"libnvrtc.so.{major}"), ctypes.c_void_p()

    def text(what):
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size := ctypes.c_size_t()))
        getattr(nvrtc, f"nvrtcGet{what}")(program, room := ctypes.create_string_buffer(size.value))
        return room.value.decode()

    include = f"-I{folder_of(major, 'cuda_fp16.h')}"
    # CuPy adds the first of these to every compilation.
    words = ["-ftz=true", *kernels.OPTIONS, include, f"-arch=sm_{architecture}", "-Xptxas=-v"]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    options = (ctypes.c_char_p * len(words))(*map(str.encode, words))
    assert nvrtc.nvrtcCompileProgram(program, len(words), options) == 0, text("ProgramLog")
    return text("PTX"), text("ProgramLog")


def entries(ptx):
    return dict(re.findall(r"\.entry (\w+)(.*?)\n}", ptx, re.S))


WIDE = r"\.global\.(v4\.[a-z]32|v2\.[a-z]64)"


@pytest.mark.parametrize(("major", "architecture"), [(12, 70), (13, 90)])
def test_every_elementwise_kernel_compiles_and_loads_16_bytes_at_a_time(major, architecture):
    bodies = entries(compile_for(major, architecture, kernels.source())[0])
    assert bodies.keys() == set(re.findall(r"^CO\w+\((\w+),", kernels.source(), re.M))
    combining = (name for name in bodies if "_to_" not in name)
    assert [name for name in combining if not re.search("ld" + WIDE, bodies[name])] == []


FLOAT32 = [Variant("add", "float32", "float32")]
ONE_OF_EACH_SHAPE = [
    *FLOAT32,
    Variant("add", "float16", "float32"),
    Variant("maximum", "bfloat16", "float32"),
    Variant("minimum", "int8", "int8"),
    Variant("multiply", "int16", "int16"),
    Variant("multiply", "int64", "int64"),
    Variant("maximum", "float64", "float64"),
    Variant("multiply", "complex64", "complex64"),
    Variant("multiply", "complex128", "complex128"),
    Variant("bitwise_xor", "float32", "bool"),
]


def flaws_of(ptx, log):
    needs = ["ld.acquire.sys", "st.release.sys", "%globaltimer", "ld" + WIDE, "st" + WIDE]
    found = [
        f"{name} lacks {need}"
        for name, body in entries(ptx).items()
        for need in needs
        if not re.search(need, body)
    ]
    # A load through the read-only cache would miss what a peer has written since.
    found += ["a load is not coherent"] * ("ld.global.nc" in ptx)
    spills = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", log)
    assert len(spills) == len(entries(ptx)) > 0
    return found + ["registers spill"] * (set(spills) != {("0", "0")})


@pytest.mark.parametrize(
    ("major", "architecture", "variants"),
    [
        *((major, 90, ONE_OF_EACH_SHAPE) for major in (12, 13)),
        *((12, architecture, FLOAT32) for architecture in (70, 80)),
        *((13, architecture, FLOAT32) for architecture in (75, 100, 120)),
    ],
)
def test_the_executor_orders_at_system_scope_moves_16_bytes_and_spills_nothing(
    major, architecture, variants
):
    assert flaws_of(*compile_for(major, architecture, executor.source(variants))) == []


def test_a_weaker_order_or_a_spill_would_be_found():
    source = executor.source(FLOAT32).replace("st.release.sys", "st.release.gpu")
    flaws = flaws_of(*compile_for(12, 90, source.replace("(THREADS, 1)", "(THREADS, 4)")))
    assert flaws == ["add_float32_as_float32 lacks st.release.sys", "registers spill"]


def test_the_kernel_that_runs_all_ranks_compiles():
    one_gpu = runpy.run_path(str(ROOT / "benchmarks/one_gpu.py"))
    assert flaws_of(*compile_for(13, 90, one_gpu["source"](FLOAT32))) == []


@pytest.mark.launches
@pytest.mark.skipif(gpus.REAL, reason="there is a GPU")
def test_the_real_cupy_without_a_driver_gets_a_clear_error():
    result = python("-m", "hetps", "bench", "all_reduce", "--device", "cuda")
    assert (result.returncode, result.stderr.count("no NVIDIA driver")) == (2, 1)
