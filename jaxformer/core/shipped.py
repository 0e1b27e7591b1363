"""What is installed: the version, and the configs and experiments that can be named without a path."""

import ast
from pathlib import Path
from typing import Literal

from jaxformer.core.errors import UserError, suggestion

VERSION = "0.1.0"
ShippedKind = Literal["configs", "experiments"]
KINDS: tuple[ShippedKind, ...] = ("configs", "experiments")
PACKAGE = Path(__file__).resolve().parent.parent


def folder(kind: ShippedKind) -> Path:
    # A wheel carries the folders inside the package; a checkout has them beside it.
    return PACKAGE / "shipped" / kind if (PACKAGE / "shipped").is_dir() else PACKAGE.parent / kind


def shipped(kind: ShippedKind) -> dict[str, Path]:
    return {path.stem: path for path in sorted(folder(kind).glob("*.py"))}


def summary(path: Path) -> str:
    """The first line of a file's docstring, read without running the file."""
    return (ast.get_docstring(ast.parse(path.read_bytes())) or "").partition("\n")[0]


def find(kind: ShippedKind, name: str) -> Path:
    known = shipped(kind)
    if name in known:
        return known[name]
    path = Path(name).expanduser()
    if not path.is_file():
        raise UserError(
            f"{name} is neither a file nor one of the shipped {kind} ({', '.join(known)}).{suggestion(name, known)}"
        )
    return path
