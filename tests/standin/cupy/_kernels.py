"""Compiles hetps's real CUDA source for the CPU. A misaligned load or a signed overflow traps."""

import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import cupy

_INCLUDE = Path(__file__).parent.parent / "include"
_FLAGS = "-O1 -std=c++17 -ffp-contract=off -fno-strict-aliasing -shared -fPIC -x c++"
_TRAPS = "-fsanitize=alignment,signed-integer-overflow -fsanitize-undefined-trap-on-error"


class RawModule:
    def __init__(self, code=None, *, options=()):
        headers = "".join(path.read_text() for path in sorted(_INCLUDE.iterdir()))
        digest = hashlib.sha256((code + headers + _FLAGS + _TRAPS).encode()).hexdigest()[:20]
        folder = Path(tempfile.gettempdir(), f"hetps-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        with (folder / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / digest).exists():
                command = ["c++", *_FLAGS.split(), *_TRAPS.split(), f"-I{_INCLUDE}", "-"]
                subprocess.run([*command, "-o", folder / "draft"], input=code.encode(), check=True)
                (folder / "draft").rename(folder / digest)
        self._library = ctypes.PyDLL(str(folder / digest))

    def get_function(self, name):
        return functools.partial(self._launch, self._library[name])

    def _launch(self, kernel, grid, block, arguments):
        cupy._check_device(arguments)
        values = cupy._raw(arguments)
        assert all(value.flags.c_contiguous for value in values)

        def run():
            words = [value.ctypes.data if value.ndim else int(value) for value in values]
            self._library.launch(kernel, *grid, *block, (ctypes.c_uint64 * 4)(*words))

        cupy.cuda.get_current_stream()._work.append(run)
