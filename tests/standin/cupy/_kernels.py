"""Compiles hetps's real CUDA source for the CPU. A misaligned load or a signed overflow traps.

A kernel that has barriers runs in the background, with STANDIN_THREADS threads of the host for each
block. STANDIN_CXXFLAGS can add a sanitizer.
"""

import ctypes
import fcntl
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import threading
from pathlib import Path

import cupy

_INCLUDE = Path(__file__).parent.parent / "include"
_FLAGS = (
    "-std=c++17 -ffp-contract=off -fno-strict-aliasing -shared -fPIC -pthread -include device.h "
    "-fsanitize=alignment,signed-integer-overflow -fsanitize-undefined-trap-on-error"
)


class RawModule:
    def __init__(self, code=None, *, options=(), enable_cooperative_groups=False):
        self._has_barriers = "__syncthreads" in code
        code = re.sub(r"__shared__ (\w+) (\w+);", r"\1 &\2 = *(\1 *)this_block->shared;", code)
        flags = f"{_FLAGS} {os.environ.get('STANDIN_CXXFLAGS', '')}"
        flags += "" if self._has_barriers else " -O1"  # The others are many, and run briefly.
        headers = "".join(path.read_text() for path in sorted(_INCLUDE.iterdir()))
        digest = hashlib.sha256((code + headers + flags).encode()).hexdigest()[:20]
        folder = Path(tempfile.gettempdir(), f"hetps-kernels-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        with (folder / f"{digest}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (folder / digest).exists():
                draft = folder / f"{digest}.draft"
                command = ["c++", *flags.split(), f"-I{_INCLUDE}", "-x", "c++", "-", "-o", draft]
                plain = os.environ | {"LD_PRELOAD": ""}
                subprocess.run(command, input=code.encode(), check=True, env=plain)
                draft.rename(folder / digest)
        self._library = (ctypes.CDLL if self._has_barriers else ctypes.PyDLL)(str(folder / digest))

    def get_function(self, name):
        return functools.partial(self._launch, self._library[name])

    def _launch(self, kernel, grid, block, arguments):
        """It keeps only addresses of a background kernel's arrays, as a GPU would."""
        cupy._check_device(arguments)
        values = cupy._raw(arguments)
        assert all(value.flags.c_contiguous for value in values)
        words = (ctypes.c_uint64 * 4)(*(v.ctypes.data if v.ndim else int(v) for v in values))
        if self._has_barriers:
            threads = int(os.environ.get("STANDIN_THREADS", 1))
            work = _in_background(self._library.run_at_once, kernel, *grid, threads, words)
        else:
            work = functools.partial(self._in_turn, kernel, *grid, *block, words, kept=values)
        cupy.cuda.get_current_stream()._work.append(work)

    def _in_turn(self, *arguments, kept):
        self._library.run_in_turn(*arguments)


def _in_background(function, *arguments):
    """Work for a stream, which returns False for as long as it is running."""
    thread = threading.Thread(target=function, args=arguments, daemon=True)

    def look():
        if not thread.ident:
            thread.start()
        thread.join(0.002)
        return not thread.is_alive()

    return look
