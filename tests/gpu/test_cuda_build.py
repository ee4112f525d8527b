"""What the real CuPy and NVRTC can confirm without a GPU: make test-cuda-build"""

import ast
import functools
import inspect
import re
from importlib import import_module

import pytest

from hetps._comm.algorithms import kernels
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


def test_the_statuses_of_a_polled_event_are_cudas():
    error = real("cupy.cuda.runtime.CUDARuntimeError")
    names = [str(error(status)).partition(":")[0] for status in (cuda._SUCCESS, cuda._NOT_READY)]
    assert names == ["cudaSuccess", "cudaErrorNotReady"]


def compile_for(architecture, source):
    from cuda.pathfinder import find_nvidia_header_directory
    from cupy_backends.cuda.libs import nvrtc

    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    include = f"-I{find_nvidia_header_directory('cudart')}"
    try:
        nvrtc.compileProgram(program, [*kernels.OPTIONS, include, f"-arch=sm_{architecture}"])
    except nvrtc.NVRTCError:
        pytest.fail(nvrtc.getProgramLog(program))
    return nvrtc.getPTX(program).decode(), nvrtc.getCUBIN(program)


@pytest.mark.parametrize("architecture", [70, 80, 90])
def test_every_kernel_compiles_with_nvrtc_and_loads_16_bytes_at_a_time(architecture):
    from cupy_backends.cuda.libs import nvrtc

    architecture = min(arch for arch in nvrtc.getSupportedArchs() if arch >= architecture)
    ptx, cubin = compile_for(architecture, kernels.source())
    bodies = dict(re.findall(r"\.entry (\w+)(.*?)\n}", ptx, re.S))
    assert bodies.keys() == set(re.findall(r"^CO\w+\((\w+),", kernels.source(), re.M))
    assert cubin
    wide = re.compile(r"ld\.global\.(v4\.[a-z]32|v2\.[a-z]64)")
    assert [name for name in bodies if "_to_" not in name and not wide.search(bodies[name])] == []


@pytest.mark.launches
@pytest.mark.skipif(gpus.REAL, reason="there is a GPU")
def test_the_real_cupy_without_a_driver_gets_a_clear_error():
    result = python("-m", "hetps", "bench", "all_reduce", "--device", "cuda")
    assert (result.returncode, result.stderr.count("no NVIDIA driver")) == (2, 1)
