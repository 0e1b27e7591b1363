"""A package's public names, imported on first use, so that reading a config or tokenising never loads JAX."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def exports(package: str, homes: Mapping[str, str]) -> Callable[[str], Any]:
    """A `__getattr__` for the package. `homes` maps each of its modules to its names, separated by spaces."""

    def find(name: str) -> Any:
        for module, names in homes.items():
            if name in names.split():
                found = importlib.import_module(f"{package}.{module}")
                return found if name == module and not hasattr(found, name) else getattr(found, name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return find
