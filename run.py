#!/usr/bin/env python3
"""Make .venv on first use, then run a command in it. Try `python3 run.py --help`."""

import hashlib
import os
import platform
import re
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"
# The Pythons and platforms for which the pinned torch has wheels.
OLDEST, NEWEST = (3, 11), (3, 14)
OLDEST_MACOS = 14
PLATFORMS = {"linux": ("x86_64", "aarch64"), "darwin": ("arm64",), "win32": ("amd64",)}
# Without a wheel, pip would compile these for many minutes and then fail.
COMPILED = "torch,numba,llvmlite,numpy,scipy,scikit-learn,pandas,jaxlib"
# What pip prints, and what it means. With no network it also finds no wheel, so order matters.
CAUSES = {
    r"No space left|Disk quota|not enough space": "the disk is full. Free about 3 GB and run again",
    r"Permission denied|Read-only file system|Access is denied": "pip may not write to a folder",
    r"CERTIFICATE_VERIFY_FAILED": "pip does not trust the index's certificate. Behind a proxy, "
    "point PIP_CERT at its certificate",
    r"NewConnectionError|ProxyError|ConnectionResetError|timed out|IncompleteRead|"
    r"NameResolutionError": "pip could not reach the index. Check the network, and run again",
    r"No matching distribution found for (\S+)": "the index has no wheel of {0} for {system}",
    r"ResolutionImpossible": "the pins in constraints.txt conflict or have no wheel for {system}",
}


def system() -> str:
    """Describe this Python and this machine."""
    version = "{}.{}".format(*sys.version_info)
    return f"Python {version} on {platform.system()} {platform.machine()}"


def unsupported() -> "str | None":
    """Return why nothing can be installed for this Python, if that is known beforehand."""
    machine = platform.machine().lower()
    if sys.platform == "darwin" and machine == "x86_64":
        return (
            "PyTorch has no wheels for Intel Macs after version 2.2. Use Linux, in a container if "
            "need be. On Apple silicon, this Python is an Intel build: install an arm64 one."
        )
    macos = platform.mac_ver()[0]
    if macos and int(macos.split(".")[0]) < OLDEST_MACOS:
        return f"this is macOS {macos}, and the pinned {TORCH} needs macOS {OLDEST_MACOS} or later."
    if not OLDEST <= sys.version_info[:2] <= NEWEST:
        return (
            f"this is {system()}, and the pinned {TORCH} has wheels for Python "
            "{}.{} to {}.{} only. Run, for example, `python{}.{} run.py`.".format(
                *OLDEST, *NEWEST, *NEWEST
            )
        )
    if machine not in PLATFORMS.get(sys.platform, ()) or sys.maxsize < 2**32:
        return (
            f"PyTorch has no wheels for {system()}. It needs a 64-bit Python, on Linux (x86-64 or "
            "ARM), macOS (Apple silicon) or Windows (x86-64)."
        )
    return None


def cause(output: str) -> str:
    """Say why pip failed, from what it printed."""
    for pattern, meaning in CAUSES.items():
        found = re.search(pattern, output)
        if found:
            return meaning.format(*found.groups(), system=system())
    return "pip's own message is above"


def make_environment() -> None:
    """Make .venv, or check the one that is there, which another Python may have made."""
    if PYTHON.exists() and succeeds("-m", "pip", "--version", quiet=True):
        if not succeeds("-c", "import run; raise SystemExit(run.unsupported())"):
            sys.exit(f"error: that Python made {VENV}. Delete the folder first.")
        return
    problem = unsupported()
    if problem:
        sys.exit(f"error: {problem}")
    try:
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    except (OSError, subprocess.CalledProcessError) as error:
        advice = "" if isinstance(error, OSError) else " On Debian or Ubuntu, install python3-venv."
        sys.exit(f"error: could not make {VENV}: {error}{advice}")


def succeeds(*arguments: str, quiet: bool = False) -> bool:
    """Run the environment's Python."""
    return not subprocess.run([str(PYTHON), *arguments], cwd=ROOT, capture_output=quiet).returncode


def install(extras: str) -> None:
    """Install the project with these extras, unless that is already done."""
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = VENV / f"installed-{hashlib.sha256(recipe + bytes(ROOT)).hexdigest()[:12]}-{extras}"
    if stamp.exists():
        return
    make_environment()
    print(f"Setting up {VENV}. The first time, this takes a few minutes.", flush=True)
    pip = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    # Any torch already there is kept. PyPI's for Linux brings 3 GB of CUDA, so it comes last.
    sources = [["--no-index"]]
    if sys.platform == "linux":
        sources.append(["--retries", "1", "--index-url", "https://download.pytorch.org/whl/cpu"])
    has_torch = succeeds("-m", "pip", "show", "torch", quiet=True) or any(
        succeeds(*pip, "--no-deps", *source, TORCH, quiet=True) for source in sources
    )
    wanted = ["-e", f".[{extras}]"] + ([] if has_torch else [TORCH])
    command = [str(PYTHON), *pip, "--only-binary", COMPILED, "-c", "constraints.txt", *wanted]
    result = subprocess.run(command, cwd=ROOT, stderr=subprocess.PIPE, text=True, errors="replace")
    print(result.stderr, end="", file=sys.stderr)
    if result.returncode:
        sys.exit(f"error: the installation failed: {cause(result.stderr)}.")
    stamp.touch()


def main() -> int:
    """Set up, and hand over to tools/."""
    if sys.version_info < OLDEST:
        sys.exit(f"error: spenlib needs Python 3.11 or later, not {sys.version.split()[0]}")
    sys.path.insert(0, str(ROOT))
    from tools.arguments import parse

    install("dev,bench" if parse().command in ("bench", "gpu") else "dev")
    command = [str(PYTHON), "-m", "tools", *sys.argv[1:]]
    path = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    child = subprocess.Popen(command, env=os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)})
    # Ctrl-C reaches the child too, which needs time to stop its kernel.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return child.wait()


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
