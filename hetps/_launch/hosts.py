"""Host files, and a check of which hosts a launcher can still reach."""

import math
import os
import re
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from hetps._core.errors import InputError
from hetps._launch.launcher import python_on_ranks

PLACEHOLDER = "{hosts}"

_PROBE_SECONDS, _TRIES, _AT_ONCE = 30, 2, 32
_PATIENCE_SECONDS = 10.0


def host_file(hosts: Iterable[str]) -> str:
    """A line for each rank, which MPICH, Open MPI and Slurm all read alike."""
    ranks = Counter(hosts)
    for host in (host for host in ranks if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", host)):
        raise InputError(f"{host!r} is no host's name, so there is no host file; mend the hosts.")
    return "".join(f"{host}\n" * number for host, number in ranks.items())


@contextmanager
def launcher_for(launcher: Sequence[str], hosts: Iterable[str]) -> Iterator[list[str]]:
    """The launcher's words, with a host file in place of `PLACEHOLDER`."""
    with tempfile.NamedTemporaryFile("w", prefix="hetps-", suffix=".hosts") as file:
        file.write(host_file(hosts))
        file.flush()
        yield [word.replace(PLACEHOLDER, file.name) for word in launcher]


def unreachable(launcher: Sequence[str], hosts: Sequence[str]) -> list[str]:
    """The hosts on which the launcher fails to start Python, twice."""

    def answers(host: str) -> bool:
        with launcher_for(launcher, [host]) as words:
            command, environment = python_on_ranks(1, ["-S", "-c", "pass"], words)
            quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
            with subprocess.Popen(
                command, env=environment, start_new_session=True, **quiet
            ) as probe:  # type: ignore[call-overload]
                with suppress(subprocess.TimeoutExpired):
                    return bool(probe.wait(_PROBE_SECONDS) == 0)
                os.killpg(probe.pid, signal.SIGKILL)
                return False

    with ThreadPoolExecutor(_AT_ONCE) as threads:
        reached = threads.map(lambda host: any(map(answers, [host] * _TRIES)), hosts)
        return [host for host, does in zip(hosts, reached, strict=True) if not does]


class LauncherWatch:
    """Tells when a launcher waits for a host that is lost, as some do for ever.

    Ranks on other hosts cannot reach the supervisor. Once they train, their heartbeats end the job,
    which frees the run's folder. Until then, the hosts are tried ever less often.
    """

    def __init__(
        self, is_locked: Callable[[], bool], launcher: Sequence[str], hosts: Sequence[str]
    ) -> None:
        self._is_locked, self._launcher, self._hosts = is_locked, launcher, hosts
        self._begun = self._looked = time.monotonic()
        self._next_probe, self._last_locked = _PATIENCE_SECONDS, math.inf

    def is_hung(self) -> bool:
        if (now := time.monotonic()) < self._looked + 1:
            return False
        self._looked = now
        if self._is_locked():
            self._last_locked, self._next_probe = now, math.inf
        if now - self._begun > self._next_probe:
            lost = unreachable(self._launcher, self._hosts)
            self._next_probe = 2 * (time.monotonic() - self._begun)
            # A launcher that starts nothing beside a running job says nothing about the hosts.
            return 0 < len(lost) < len(self._hosts)
        return now - self._last_locked > _PATIENCE_SECONDS
