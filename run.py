#!/usr/bin/env python3
"""Make .venv on first use, then run a command in it. Try `python3 run.py --help`."""

import hashlib
import os
import signal
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
TORCH = "torch==2.13.0"


def succeeds(*arguments: str, quiet: bool = False) -> bool:
    """Run the environment's Python."""
    return not subprocess.run([str(PYTHON), *arguments], cwd=ROOT, capture_output=quiet).returncode


def install(extras: str) -> None:
    """Install the project with these extras, unless that is already done."""
    recipe = b"".join((ROOT / name).read_bytes() for name in ("pyproject.toml", "constraints.txt"))
    stamp = VENV / f"installed-{hashlib.sha256(recipe + bytes(ROOT)).hexdigest()[:12]}-{extras}"
    if stamp.exists():
        return
    print(f"Setting up {VENV}. The first time, this takes a few minutes.", flush=True)
    if not (PYTHON.exists() and succeeds("-m", "pip", "--version", quiet=True)):
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    pip = ("-m", "pip", "install", "--quiet", "--disable-pip-version-check")
    # Any torch already there is kept. PyPI's for Linux brings 3 GB of CUDA, so it comes last.
    sources = [["--no-index"]]
    if sys.platform == "linux":
        sources.append(["--index-url", "https://download.pytorch.org/whl/cpu"])
    has_torch = succeeds("-m", "pip", "show", "torch", quiet=True) or any(
        succeeds(*pip, "--no-deps", *source, TORCH, quiet=True) for source in sources
    )
    wanted = ["-e", f".[{extras}]"] + ([] if has_torch else [TORCH])
    if not succeeds(*pip, "-c", "constraints.txt", *wanted):
        sys.exit("error: the installation failed. It needs the network; run this again to resume.")
    stamp.touch()


def main() -> int:
    """Set up, and hand over to tools/."""
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit(f"error: spenlib needs Python 3.11 or later, not {sys.version.split()[0]}")
    sys.path.insert(0, str(ROOT))
    from tools.arguments import parse

    install("dev,bench" if parse().command == "bench" else "dev")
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
