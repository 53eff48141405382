"""Finding a data file in the user's folder, or fetching it into the user's cache."""

import os
from pathlib import Path

Folder = str | os.PathLike[str] | None
_RETRIES = 3  # pooch waits 1, 2 and 3 seconds before them


def locate(folder: Folder, name: str, source: str, checksum: str, collection: str) -> Path:
    """Return the file `name`: as it is from `folder`, or else downloaded and checked."""
    if folder is not None:
        path = Path(folder).expanduser() / name
        if not path.is_file():
            raise FileNotFoundError(f"{collection} needs the file {name}, which {folder} lacks")
        return path
    import pooch
    import requests

    cache = pooch.os_cache("spenlib") / collection
    advice = f"Or put the {collection} files in a folder yourself, and pass that folder."
    files = pooch.create(cache, source, registry={name: checksum}, retry_if_failed=_RETRIES)
    try:
        return Path(files.fetch(name, progressbar=True))
    except requests.HTTPError as error:
        raise ConnectionError(f"the server refused the download: {error}. {advice}") from None
    except requests.RequestException as error:
        raise ConnectionError(
            f"could not download {source}{name} in {_RETRIES + 1} tries "
            f"({type(error).__name__}). Check the network. {advice}"
        ) from None
    except OSError as error:
        raise OSError(f"could not write {name} into {cache}: {error}. {advice}") from None
    except ValueError:
        raise ValueError(
            f"the download of {source}{name} has the wrong hash and was discarded. "
            f"Try again. {advice}"
        ) from None
