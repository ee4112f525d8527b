"""The parts that hetps's sbatch scripts share."""

import re
import shlex
import sys
from collections.abc import Iterable

MARK = "# Written by hetps."


def script(name: str, options: Iterable[str], commands: Iterable[str]) -> str:
    lines = [
        "#!/bin/bash",
        f"{MARK} Add your account and time limit below, and submit it with sbatch.",
        "# Where Slurm's default does not suit your MPI, export HETPS_MPI=pmix (Open MPI) or pmi2.",
        f"#SBATCH --job-name={re.sub(r'[^A-Za-z0-9_.-]', '_', name)}",
        *(f"#SBATCH {option}" for option in options),
        "set -eu",
        *commands,
    ]
    return "\n".join(lines) + "\n"


def command(*words: object) -> str:
    """Runs hetps with this Python. Every word stays one word, whatever is in it."""
    return shlex.join([sys.executable, "-P", "-m", "hetps", *map(str, words)])
