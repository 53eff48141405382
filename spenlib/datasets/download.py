"""Finding a data file in the user's folder, or fetching it into the user's cache."""

import os
from pathlib import Path

Folder = str | os.PathLike[str] | None


def locate(folder: Folder, name: str, source: str, checksum: str, collection: str) -> Path:
    """Return the file `name`: as it is from `folder`, or else downloaded and checked."""
    if folder is not None:
        path = Path(folder).expanduser() / name
        if not path.is_file():
            raise FileNotFoundError(f"{collection} needs the file {name}, which {folder} lacks")
        return path
    import pooch

    cache = pooch.os_cache("spenlib") / collection
    advice = f"Or put the {collection} files in a folder yourself, and pass that folder."
    try:
        return Path(pooch.retrieve(source + name, checksum, name, cache))
    except OSError as error:
        raise ConnectionError(
            f"could not download {source}{name} into {cache} ({type(error).__name__}). "
            f"Check the network. {advice}"
        ) from None
    except ValueError:
        raise ValueError(
            f"the download of {source}{name} has the wrong hash and was discarded. "
            f"Try again. {advice}"
        ) from None
