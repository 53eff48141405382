"""Runs of one function over many settings: in parallel, on one machine or several, and cached."""

import contextlib
import hashlib
import inspect
import itertools
import json
import os
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import joblib
import pandas as pd
import torch
from tqdm import tqdm

from spenlib.files import write_atomically

Row = dict[str, Any]
Trial = Callable[..., Row | list[Row]]


def grid(**axes: Any) -> list[Row]:
    """Return every combination of the lists and ranges given. Any other value is held fixed."""
    values = [axis if isinstance(axis, list | range) else [axis] for axis in axes.values()]
    return [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*values)]


def source_hash() -> str:
    """Return a hash of the library's source."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _run(index: int, trial: Trial, setting: Row, source: str) -> tuple[int, list[Row]]:
    if source_hash() != source:
        raise RuntimeError("a worker has a different version of spenlib from the sweep's")
    # One thread a run, so that a row does not depend on how many workers there are.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        start = time.process_time()
        result = trial(**setting)
        seconds = time.process_time() - start
    finally:
        torch.set_num_threads(threads)
    rows = result if isinstance(result, list) else [result]
    return index, [{**setting, **row, "cpu_seconds": seconds} for row in rows]


def sweep(
    trial: Trial,
    settings: Iterable[Mapping[str, Any]],
    *,
    jobs: int = -1,
    scheduler: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Call ``trial(**setting)`` for each setting, and return the settings beside the results.

    Args:
        trial: A function that returns a dictionary of numbers and strings, or a list of them.
        settings: Keyword arguments, as from :func:`grid`.
        jobs: The number of local processes. -1 uses every core.
        scheduler: The address of a Dask scheduler to use instead. Its workers need this same
            version of the library.
        cache: A folder for finished runs. One is reused only for the same setting, library
            source, source of `trial` and its module, and version of PyTorch.
        progress: Whether to show a progress bar.
    """
    todo, source = [dict(setting) for setting in settings], source_hash()
    if not todo:
        return pd.DataFrame()
    paths, done = {}, {}
    if cache is not None:
        Path(cache).mkdir(parents=True, exist_ok=True)
        module = inspect.getmodule(trial)
        code = [inspect.getsource(trial), inspect.getclosurevars(trial).nonlocals]
        if module is not None and hasattr(module, "__file__"):
            code.append(inspect.getsource(module))
        version = joblib.hash([source, code, str(torch.__version__)])
        for index, setting in enumerate(todo):
            paths[index] = Path(cache) / f"{joblib.hash([version, setting])}.json"
            if paths[index].exists():
                done[index] = json.loads(paths[index].read_bytes())
    calls = [joblib.delayed(_run)(i, trial, s, source) for i, s in enumerate(todo) if i not in done]
    with contextlib.ExitStack() as stack:
        if scheduler:
            from distributed import Client

            stack.enter_context(Client(scheduler))
            stack.enter_context(joblib.parallel_config(backend="dask"))
        workers = jobs if scheduler or len(calls) > 1 else 1
        results = joblib.Parallel(workers, batch_size=1, return_as="generator_unordered")(calls)
        bar = tqdm(
            results, trial.__name__, len(todo), initial=len(done), disable=not progress, leave=False
        )
        for index, rows in bar:
            text = json.dumps(rows, default=lambda number: number.item())
            done[index] = json.loads(text)
            if paths:
                write_atomically(paths[index], text.encode())
    return pd.DataFrame([row for index in range(len(todo)) for row in done[index]])
