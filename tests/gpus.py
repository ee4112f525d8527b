"""Which CuPy the tests get: the real one where there is a GPU, and else the stand-in."""

import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

STANDIN = Path(__file__).parent / "standin"
HAS_CUPY = find_spec("cupy") is not None
REAL = bool(os.environ.get("HETPS_REQUIRE_GPU")) or (HAS_CUPY and Path("/dev/nvidiactl").exists())
USABLE = REAL or (sys.platform == "linux" and shutil.which("c++") is not None)

needs_cupy = pytest.mark.skipif(not USABLE, reason="needs a GPU, or C++ for the stand-in")
needs_standin = pytest.mark.skipif(REAL or not USABLE, reason="needs the stand-in")
needs_hardware = pytest.mark.skipif(not REAL, reason="needs a GPU")


def in_front(folder):
    """The environment in which `folder` comes first, and all that was found before still is."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.getenv("PYTHONPATH")]))}


ENVIRONMENT = {} if REAL else in_front(STANDIN)


def load_cupy():
    if not REAL and str(STANDIN) not in sys.path:
        sys.path.insert(0, str(STANDIN))
    import cupy

    return cupy
