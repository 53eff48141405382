"""Runs of one function over many settings: in parallel, on one machine or several, and cached."""

import contextlib
import functools
import hashlib
import importlib
import importlib.metadata
import itertools
import json
import os
import pickle
import platform
import time
import uuid
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle
import joblib
import pandas as pd
import torch
from tqdm import tqdm

from spenlib.experiments.fingerprint import Fingerprint, OpaqueError, file_digest, own_files
from spenlib.files import write_atomically

Row = dict[str, Any]
Trial = Callable[..., Row | list[Row]]
Variables = dict[tuple[str, str], bytes]

# The packages that the library computes with.
_NUMERICAL = ("numpy", "scikit-learn", "scipy", "torch")


def grid(**axes: Any) -> list[Row]:
    """Return every combination of the lists and ranges given. Any other value is held fixed."""
    values = [axis if isinstance(axis, list | range) else [axis] for axis in axes.values()]
    return [dict(zip(axes, chosen, strict=True)) for chosen in itertools.product(*values)]


def source_hash() -> str:
    """Return a hash of the library's source."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _pickled(value: object) -> bytes | None:
    try:
        return None if isinstance(value, ModuleType) else cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError):  # A worker keeps its own lock or open file.
        return None


def _pack(variables: Mapping[tuple[str, str], Any]) -> Variables:
    """Pickle the variables that a worker would otherwise read from the files, not from memory."""
    importable = {key: value for key, value in variables.items() if key[0] != "__main__"}
    return {key: packed for key, value in importable.items() if (packed := _pickled(value))}


def _unpack(variables: Variables) -> None:
    for (module, path), packed in variables.items():
        *classes, name = path.split(".")
        # What cannot be imported by name travels whole, with the trial.
        with contextlib.suppress(ImportError, AttributeError):
            owner = functools.reduce(getattr, classes, importlib.import_module(module))
            # An equal value is left alone, since other objects may rely on its identity.
            if not hasattr(owner, name) or _pickled(getattr(owner, name)) != packed:
                setattr(owner, name, pickle.loads(packed))


def _run(
    index: int, trial: Trial, setting: Row, source: str, variables: Variables
) -> tuple[int, str]:
    """Run one trial. Returns, as JSON, its rows and the user's files that it could have run."""
    if source_hash() != source:
        raise RuntimeError("a worker has a different version of spenlib from the sweep's")
    _unpack(variables)
    own_files()  # Note the files now, in case one is edited while the trial runs.
    # One thread a run, so that a row does not depend on how many workers there are.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        start = time.process_time()
        result = trial(**setting)
        seconds = time.process_time() - start
    finally:
        torch.set_num_threads(threads)
    rows = [
        row | {"cpu_seconds": seconds} for row in (result if isinstance(result, list) else [result])
    ]
    entry = {"rows": rows, "files": own_files()}
    return index, json.dumps(entry, default=lambda number: number.item())


def _read(path: Path, files: Mapping[str, str]) -> list[Row] | None:
    """Return cached rows, unless a module that was loaded when they were made has changed."""
    if not path.exists():
        return None
    entry = json.loads(path.read_bytes())
    # A worker on another machine keeps the same module at another path.
    same = (file_digest(files.get(name, at)) == was for name, (at, was) in entry["files"].items())
    return entry["rows"] if all(same) else None


def _plan(
    trial: Trial, todo: list[Row], source: str, cache: str | os.PathLike[str] | None
) -> tuple[dict[int, Path], dict[tuple[str, str], Any]]:
    """Return where each run is cached, if anywhere, and the variables that the runs can reach."""
    try:
        code = Fingerprint(trial)
        runs = [Fingerprint(sorted(setting.items())) for setting in todo]
    except OpaqueError as error:
        if cache is not None:
            message = f"the trial reaches {error}, where a change cannot be seen; no run is cached"
            warnings.warn(message, stacklevel=3)
        return {}, {}
    variables = {key: value for part in (code, *runs) for key, value in part.variables.items()}
    if cache is None:
        return {}, variables
    Path(cache).mkdir(parents=True, exist_ok=True)
    versions = [platform.python_version(), source, *map(importlib.metadata.version, _NUMERICAL)]
    keys = (joblib.hash(" ".join([*versions, code.digest, run.digest])) for run in runs)
    return {index: Path(cache, f"{key}.json") for index, key in enumerate(keys)}, variables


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
        trial: A callable that returns a dictionary of numbers and strings, or a list of them.
        settings: Keyword arguments, as from :func:`grid`.
        jobs: The number of local processes. -1 uses every core.
        scheduler: The address of a Dask scheduler to use instead. Its workers need this same
            version of the library.
        cache: A folder for finished runs. One is reused only while the setting, the library and
            all the code and variables that `trial` can reach are unchanged. What a trial reads
            from data files or the environment is not watched.
        progress: Whether to show a progress bar.
    """
    todo, source = [dict(setting) for setting in settings], source_hash()
    if not todo:
        return pd.DataFrame()
    paths, variables = _plan(trial, todo, source, cache)
    files = {name: file for name, (file, _) in own_files().items()}
    done = {i: rows for i, path in paths.items() if (rows := _read(path, files)) is not None}
    waiting = [index for index in range(len(todo)) if index not in done]
    with contextlib.ExitStack() as stack:
        workers = jobs if scheduler or len(waiting) > 1 else 1
        if scheduler:
            from distributed import Client

            stack.enter_context(Client(scheduler))
            stack.enter_context(joblib.parallel_config(backend="dask"))
        remote = scheduler or joblib.effective_n_jobs(workers) > 1
        packed = _pack(variables) if remote else {}
        calls = [joblib.delayed(_run)(i, trial, todo[i], source, packed) for i in waiting]
        # A worker kept from an earlier sweep holds the user's modules as they were then.
        # joblib starts new ones whenever the initializer's arguments differ.
        fresh = {} if scheduler else {"initializer": id, "initargs": (uuid.uuid4().hex,)}
        parallel = joblib.Parallel(workers, batch_size=1, return_as="generator_unordered", **fresh)
        results = parallel(calls)
        name = getattr(getattr(trial, "func", trial), "__name__", type(trial).__name__)
        bar = tqdm(results, name, len(todo), initial=len(done), disable=not progress, leave=False)
        for index, text in bar:
            done[index] = json.loads(text)["rows"]
            if paths:
                write_atomically(paths[index], text.encode())
    return pd.DataFrame([setting | row for i, setting in enumerate(todo) for row in done[i]])
