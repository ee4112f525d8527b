"""Takes hetps to a GPU machine that has no network.

    python tools/gpu_wheels.py fetch [--python 3.12] [--arch x86_64]    where there is a network
    python tools/gpu_wheels.py install FOLDER                           on the GPU machine

`fetch` downloads into .whl/ an MPI and all that hetps and its tests need, but for NumPy, CuPy,
NCCL and PyTorch. `install` makes a virtual environment that sees the machine's own packages, and
adds only the wheels that it lacks. Both need nothing but Python and pip.
"""

import argparse
import configparser
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WHEELS = ROOT / ".whl"
MOST_BYTES = 64 << 20  # For the checkout and the wheels together.
PIP = ["-m", "pip", "--quiet", "--disable-pip-version-check"]


def requirements():
    """To run hetps and its tests. NVML's binding is how rings find NVLink."""
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    extras = setup["options.extras_require"]
    lists = [setup["options"]["install_requires"], extras["mpich"], extras["test"], "nvidia-ml-py"]
    return [line for each in lists for line in each.splitlines() if line]


def build_requirements():
    return tomllib.loads((ROOT / "pyproject.toml").read_text())["build-system"]["requires"]


def checkout_bytes():
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.check_output(command, cwd=ROOT, text=True).split("\0")
    return sum(path.stat().st_size for name in names if (path := ROOT / name).is_file())


def fetch(python, arch):
    # pip takes a platform's tag literally, so every glibc up to that of RHEL 8 is named.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, 29))]
    target = [f"--python-version={python}", *(f"--platform={tag}_{arch}" for tag in tags)]
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--only-binary=:all:", f"--dest={folder}", *target]
        if subprocess.call(
            [sys.executable, *PIP, *download, *requirements(), *build_requirements()]
        ):
            sys.exit(f"gpu-wheels: pip could not fetch the wheels for Python {python} on {arch}.")
        for wheel in Path(folder).glob("numpy-*"):
            wheel.unlink()  # CuPy cannot be there without it.
        # Replaced only now, so that a failed download leaves the earlier wheels.
        shutil.rmtree(WHEELS, ignore_errors=True)
        shutil.copytree(folder, WHEELS)
    sizes = [wheel.stat().st_size for wheel in WHEELS.iterdir()]
    total = sum(sizes) + checkout_bytes()
    print(
        f"{WHEELS} has {len(sizes)} wheels for Python {python} on {arch}: "
        f"{sum(sizes) / 2**20:.1f} MiB, and {total / 2**20:.1f} MiB with the checkout"
    )
    if total > MOST_BYTES:
        sys.exit(
            f"gpu-wheels: that is over {MOST_BYTES >> 20} MiB. Delete the wheels of packages that "
            "the GPU machine has, or large files that `git status` lists."
        )


def overlay(folder):
    """Makes an empty environment that sees this Python's packages. Returns its Python."""
    if folder.exists() and not (folder / "pyvenv.cfg").exists():
        sys.exit(f"gpu-check: {folder} is not a virtual environment; name a new folder.")
    # venv's own option would show the base interpreter's packages, not this environment's.
    homes = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    venv.create(folder, clear=True, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    lines = (f"import site; site.addsitedir({home!r})\n" for home in homes)
    (packages / "machine.pth").write_text("".join(lines))
    # CuPy looks for CUDA's libraries and headers in the environment itself, not along sys.path.
    if nvidia := next((path for home in homes if (path := Path(home, "nvidia")).is_dir()), None):
        (packages / "nvidia").symlink_to(nvidia)
    return folder / "bin/python"


def install(folder):
    offline = [overlay(folder), *PIP, "install", "--no-index", f"--find-links={WHEELS}"]
    for words in (
        # The machine's mpi4py may be tied to another MPI, and MPICH's wheel works only in place.
        ["--ignore-installed", "--no-deps", "mpi4py", "mpich"],
        [*requirements(), *build_requirements()],
        # This builds the C extension, if there is a compiler.
        ["--no-deps", "--no-build-isolation", "--editable", ROOT],
    ):
        if subprocess.call([*offline, "--no-warn-conflicts", *words]):
            version = sysconfig.get_python_version()
            sys.exit(
                f"gpu-check: pip could not install from {WHEELS}. This Python needs NumPy and pip "
                f"of its own, and the wheels of `make gpu-wheels GPU_PYTHON={version}`."
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    fetching = commands.add_parser("fetch")
    fetching.add_argument("--python", default="3.12", help="the GPU machine's version")
    fetching.add_argument("--arch", default="x86_64", help="the GPU machine's processor")
    commands.add_parser("install").add_argument("folder", type=Path)
    args = parser.parse_args()
    if args.command == "fetch":
        fetch(args.python, args.arch)
    else:
        install(args.folder.absolute())
