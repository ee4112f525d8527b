"""Writes executables with nccl-tests' names, for scripts that call those."""

import shlex
import sys
from pathlib import Path

from hetps._bench.workload import NAMES
from hetps._cli import options
from hetps._core.errors import InputError

_MARK = "# Written by `hetps bench --install-shims`."


def install(folder: Path, device: str) -> None:
    paths = {name: folder / f"{name.replace('all_to_all', 'alltoall')}_perf" for name in NAMES}
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make {folder}: {error.strerror}; name another folder.") from None
    for path in paths.values():  # nccl-tests' own programs must not be lost.
        options.check_free(path, _MARK, "--install-shims")
    for name, path in paths.items():
        words = [sys.executable, "-P", "-m", "hetps", "bench", name, "--shim", f"--device={device}"]
        print(options.write(path, f'#!/bin/sh\n{_MARK}\nexec {shlex.join(words)} "$@"\n'))
        path.chmod(0o755)
