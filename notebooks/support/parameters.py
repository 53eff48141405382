"""A notebook's parameters: reading their defaults, and checking and converting what users give."""

import ast
import difflib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import jupytext
import pydantic
import yaml

ROOT = Path(__file__).parents[2]
"""The checkout, which holds the notebooks and the recorded results."""

# YAML leaves 1e3 as text, which pydantic reads as a float but not as an int.
_TYPES: dict[type, Any] = {
    int: Annotated[int, pydantic.BeforeValidator(lambda v: float(v) if isinstance(v, str) else v)]
}
_LIMITS: dict[str, Any] = {
    "seed": pydantic.conint(ge=0, lt=2**32),
    "seeds": pydantic.conint(ge=1, le=10_000),
}


def unknown(kind: str, name: str, known: Iterable[str]) -> ValueError:
    """Make the error for a name that does not exist, with the nearest one that does."""
    known = sorted(known)
    nearest = difflib.get_close_matches(name, known, 1, 0)[0]
    return ValueError(
        f"no {kind} {name!r}; did you mean {nearest!r}? There are: {', '.join(known)}"
    )


def defaults(notebook: str) -> dict[str, Any]:
    """Return the assignments in a notebook's parameters cell."""
    cells = jupytext.read(ROOT / "notebooks" / f"{notebook}.py").cells
    (source,) = (cell.source for cell in cells if "parameters" in cell.metadata.get("tags", ()))
    lines = (line for line in ast.parse(source).body if isinstance(line, ast.Assign))
    return {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in lines}


def convert(given: Mapping[str, Any], default: Mapping[str, Any]) -> dict[str, Any]:
    """Give each value the type of its default, so that the text ``1e-3`` becomes a number."""
    converted = {}
    for name, value in given.items():
        if name not in default:
            raise unknown("parameter", str(name), default)
        kind = _LIMITS.get(name, _TYPES.get(type(default[name]), type(default[name])))
        try:
            if kind is list:
                item = type(default[name][0])
                kind = pydantic.conlist(_TYPES.get(item, item), min_length=1)
                if isinstance(value, str):
                    value = yaml.safe_load(value if value.startswith("[") else f"[{value}]")
                value = value if isinstance(value, list) else [value]
            converted[name] = pydantic.TypeAdapter(kind).validate_python(value)
        except (pydantic.ValidationError, yaml.YAMLError) as error:
            reason = "Bad list" if isinstance(error, yaml.YAMLError) else error.errors()[0]["msg"]
            raise ValueError(
                f"parameter {name} cannot be {value!r}. {reason}; its default is {default[name]!r}"
            ) from None
    return converted
