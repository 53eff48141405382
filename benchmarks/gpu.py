"""Time training, HMC and the search on this machine's GPU: `python -m benchmarks.gpu FOLDER`."""

import os
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import pandas as pd
import torch

from benchmarks import end_to_end, harness, hmc, search
from notebooks.support import records

CASES: dict[str, tuple[Any, ...]] = {
    "training, batch 32, K 8, width 32": (end_to_end.case, "softplus", 32, 8, 32, 10, 25, 300),
    "training, batch 4096, K 8, width 128": (end_to_end.case, "softplus", 4096, 8, 128, 10, 25, 30),
    "HMC, 32 × 8 chains, width 32": (hmc.case, "relu", 32, 8, 32),
    "HMC, 1024 × 32 chains, width 128": (hmc.case, "relu", 1024, 32, 128),
    "search, 60 Sudokus, 128 starts": (search.case, 60, 128, 200),
}


def rows(device: str) -> Iterator[dict[str, object]]:
    """Yield our rows beside each peer that can use the GPU."""
    for shape, (build, *arguments) in CASES.items():
        ours, peers, check = build(*arguments, device=device)
        first_calls = {name: harness.seconds(work) for name, work in (ours | peers).items()}
        check()
        if jax.default_backend() == "cpu":
            peers = {name: work for name, work in peers.items() if "JAX" not in name}
        for row in harness.compare(ours, peers, first_calls):
            # The process's memory says nothing about the card's.
            row = {"shape": shape} | {key: row[key] for key in row if not key.endswith("_mb")}
            print(*(f"{v:.3g}" if isinstance(v, float) else v for v in row.values()), sep=" | ")
            yield row


def main(folder: str) -> None:
    """Run the cases, and record them."""
    # By default JAX takes most of the card's memory, and multiplies in less than single precision.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jax.config.update("jax_default_matmul_precision", "highest")
    warnings.filterwarnings("ignore", ".*are unreliable")
    kind, start = str(torch.accelerator.current_accelerator()), time.perf_counter()
    settings = {"gpu": torch.cuda.get_device_name() if kind == "cuda" else kind}
    table = pd.DataFrame(rows(kind))
    print(f"\n{settings['gpu']}\n{table.round(2).to_string(index=False)}")
    peers = ["jax", "blackjax", "torchebm"]
    records.write(Path(folder), "speed_gpu", table, settings, time.perf_counter() - start, peers)


if __name__ == "__main__":
    main(*sys.argv[1:])
