"""Writing files so that an interruption leaves the old contents whole."""

import os
import shutil
import uuid
from pathlib import Path


def write_atomically(path: str | os.PathLike[str], contents: bytes) -> None:
    """Replace the file at `path` with `contents`, all at once or not at all."""
    path = Path(path).resolve()
    if not path.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path.name}: the folder {path.parent} is missing")
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
