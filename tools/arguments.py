"""The command line. Standard library only, so that help needs no set-up."""

import argparse
from collections.abc import Sequence


def parse(words: Sequence[str] | None = None) -> argparse.Namespace:
    """Parse the arguments of run.py."""
    parser = argparse.ArgumentParser("python3 run.py", description="Reproduce and test spenlib.")
    commands = parser.add_subparsers(dest="command", required=True)
    reproduce = commands.add_parser(
        "reproduce", help="rerun notebooks and build the book from them"
    )
    reproduce.add_argument("notebooks", nargs="*", help="names such as table1; all by default")
    reproduce.add_argument(
        "-p",
        "--parameter",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in every chosen notebook that has it",
    )
    reproduce.add_argument("-f", "--file", help="read parameters from a YAML file")
    reproduce.add_argument("--full", action="store_true", help="run at the recorded scale")
    reproduce.add_argument("--scheduler", help="the address of a Dask scheduler for the sweeps")
    reproduce.add_argument(
        "--publish",
        action="store_true",
        help="replace the committed notebooks or, with --full, the recorded results",
    )
    commands.add_parser("test", help="run ruff, mypy, pytest, nbval and the strict book build")
    commands.add_parser("book", help="build the book from the committed notebooks")
    bench = commands.add_parser("bench", help="time the library beside its peers")
    bench.add_argument("groups", nargs="*", help="names such as hmc; all by default")
    bench.add_argument("--publish", action="store_true", help="replace the recorded results")
    gpu = commands.add_parser("gpu", help="test and time the library on this machine's GPU")
    gpu.add_argument("--publish", action="store_true", help="replace the recorded results")
    return parser.parse_args(words)
