"""The commands of run.py. In an environment of your own, use `python -m tools`."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import nbformat
import torch

from notebooks.support.parameters import ROOT
from notebooks.support.records import RECORDED
from spenlib.files import write_atomically
from tools import book, notebooks
from tools.arguments import parse

RUNS = ROOT / "_runs"


def _publish(files: Iterable[Path], folder: Path) -> None:
    for file in files:
        write_atomically(folder / file.name, file.read_bytes())


def _written_since(start: float) -> list[Path]:
    return [file for file in (RUNS / "results").glob("[!.]*") if file.stat().st_mtime >= start]


def _print_summary(path: Path) -> None:
    for cell in nbformat.read(path, 4).cells:
        if "summary" in cell.metadata.get("tags", ()):
            print(f"\n{cell.outputs[-1].data['text/plain']}")


def reproduce(arguments: argparse.Namespace) -> None:
    """Run the chosen notebooks, and build the book from those runs."""
    given = notebooks.read_parameters(Path(arguments.file)) if arguments.file else {}
    given |= dict(arguments.parameter)
    committed = not given.keys() - {"folder", "device"}
    if arguments.publish and not (committed if arguments.full else not given):
        raise ValueError("--publish takes its parameters from the committed files; edit those")
    runs = notebooks.plan(arguments.notebooks, given, arguments.full)
    os.environ["SPENLIB_CACHE"] = str(RUNS / "cache")
    if arguments.scheduler:
        os.environ["SPENLIB_SCHEDULER"] = arguments.scheduler
    if arguments.full:
        os.environ["SPENLIB_RECORD"] = str(RUNS / "results")
        os.environ["SPENLIB_REPLACE"] = "1" * arguments.publish
    start = time.time()
    fresh = [notebooks.execute(*run, RUNS / "notebooks", committed) for run in runs.items()]
    if arguments.publish and arguments.full:
        _publish(_written_since(start), RECORDED)
    elif arguments.publish:
        _publish(fresh, notebooks.NOTEBOOKS)
    print("Building the book", flush=True)
    front = book.build(RUNS / "book", fresh)
    for path in fresh:
        _print_summary(path)
    print(f"\nThe book, with these runs: {front.as_uri()}")


def _module(*arguments: str, **environment: str) -> None:
    print(f"\n$ {' '.join(arguments)}", flush=True)
    command = [sys.executable, "-m", *arguments]
    if subprocess.run(command, cwd=ROOT, env=os.environ | environment).returncode:
        raise ValueError(f"{arguments[0]} failed")


def test(arguments: argparse.Namespace) -> None:
    """Run every check, and stop at the first that fails."""
    _module("ruff", "check", ".")
    _module("ruff", "format", "--check", ".")
    _module("mypy")
    parallel = ("pytest", "-q", "-n", "auto", "--maxprocesses", "4")
    one_thread = {"OMP_NUM_THREADS": "1", "SPENLIB_JOBS": "1"}
    _module(*parallel, **one_thread)
    build_book(arguments)
    _module(*parallel, "tests/browser", "tests/tools/test_site.py")
    _module(*parallel, "--dist", "loadscope", "--nbval", "notebooks", **one_thread)


def build_book(arguments: argparse.Namespace) -> None:
    """Build the book from the committed notebooks."""
    print(f"The book: {book.build(ROOT / '_build').as_uri()}")


def bench(arguments: argparse.Namespace) -> None:
    """Run the benchmarks."""
    start = time.time()
    _module("benchmarks", str(RUNS / "results"), *arguments.groups)
    if arguments.publish:
        _publish(_written_since(start), RECORDED)


def gpu(arguments: argparse.Namespace) -> None:
    """Run the tests that need a GPU, and then its benchmarks."""
    if not torch.accelerator.is_available():
        raise ValueError(
            f"PyTorch {torch.__version__} finds no GPU. The book's page on rerunning says how to "
            "install a CUDA build."
        )
    start = time.time()
    _module("pytest", "-q", "-m", "gpu", "-n", "auto", "--maxprocesses", "4", OMP_NUM_THREADS="1")
    _module("benchmarks.gpu", str(RUNS / "results"))
    if arguments.publish:
        _publish(_written_since(start), RECORDED)


def main() -> None:
    """Run the command, and turn an expected failure into one message."""
    arguments = parse()
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"
    commands = {
        "reproduce": reproduce,
        "test": test,
        "book": build_book,
        "bench": bench,
        "gpu": gpu,
    }
    try:
        commands[arguments.command](arguments)
    except (ValueError, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. Finished runs are cached, so the same command resumes.")


if __name__ == "__main__":
    main()
