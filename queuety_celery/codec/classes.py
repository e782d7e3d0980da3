"""Naming a class, and finding it by that name among those that are loaded. Nothing is imported."""

import sys
from collections.abc import Iterator
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

_MAIN = ("__main__", "__mp_main__")


def qualified_name(target: Any, separator: str = ".") -> str:
    named = target if hasattr(target, "__qualname__") else type(target)
    module = _script_module() if named.__module__ in _MAIN else named.__module__
    return f"{module}{separator}{named.__qualname__}"


def name_of(kind: type) -> str:
    return qualified_name(kind, ":")


def find(name: str) -> type | None:
    module, _, path = name.partition(":")
    found: Any = sys.modules["__main__"] if module == _script_module() else sys.modules.get(module)
    if found is None:
        return None
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)  # A module's __getattr__ could import.
    if isinstance(found, type):
        return found
    # An enum that a function made, or that goes by another name in its module: take the newest.
    leaf = path.rpartition(".")[2]
    named = [kind for kind in descendants(Enum) if kind.__name__ == leaf and name_of(kind) == name]
    return named[-1] if named else None


def descendants(base: type) -> Iterator[type]:
    """The loaded classes that derive from `base`. Siblings come oldest first."""
    kind: type
    for kind in type.__subclasses__(base):
        yield kind
        yield from descendants(kind)


@cache
def _script_module() -> str:
    """The name under which a worker would import the running script."""
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    if not (file := getattr(main, "__file__", None)):
        return "__main__"
    path = Path(file).absolute()
    parts = [path.stem]
    while ((path := path.parent) / "__init__.py").exists() and path != Path.cwd():
        parts.insert(0, path.name)
    return ".".join(parts)
