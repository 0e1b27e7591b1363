"""Trees of arrays by path. Paths name weights in checkpoints, and in the patterns of a config."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import jax
from flax.traverse_util import unflatten_dict

from jaxformer.core.errors import UserError
from jaxformer.core.values import split_commas
from jaxformer.parallel.spanning import whole

Tree = Any
EXTRA_HEAD = "extra_head"  # Under this name a run keeps the weights that its objective owns, beside the model's.


def path_name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_path(tree: Tree) -> dict[str, Any]:
    """Leaves by a path such as decoder/layer_0/attention/query/kernel."""
    return {path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def nested(flat: Mapping[str, Any]) -> Tree:
    """The inverse of `by_path`."""
    return unflatten_dict(dict(flat), sep="/")


def map_by_path(function: Callable[..., Any], tree: Tree, *rest: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, *leaves: function(path_name(path), *leaves), tree, *rest)


def matches(path: str, patterns: Sequence[str]) -> bool:
    """A pattern matches any run of whole names, with shell wildcards: `embedding`, `layer_0`, `attention/*/kernel`."""
    return any(fnmatchcase(f"/{path}/", f"*/{pattern.strip('/')}/*") for pattern in patterns)


def check_patterns(patterns: Sequence[str], tree: Tree, field: str, what: str = "weight") -> None:
    paths = list(by_path(tree))
    for pattern in patterns:
        if not any(matches(path, [pattern]) for path in paths):
            names = dict.fromkeys(name for path in paths for name in path.split("/"))
            raise UserError(unmatched(field, pattern, what, names))


def unmatched(field: str, pattern: str, what: str, names: Iterable[str]) -> str:
    if "," in pattern:
        return f"{field} has the one pattern {pattern!r}. In Python, write a list: {split_commas(pattern)}."
    return f"{field} has {pattern!r}, which matches no {what}. Paths consist of: {', '.join(names)}."


def count(tree: Tree) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree))


def sha256(tree: Tree) -> str:
    """A hash of paths, shapes and bits, whatever the sharding. All hosts call it, and gather one array at a time."""
    content = hashlib.sha256()
    for path, leaf in sorted(by_path(tree).items()):
        content.update(f"{path}{leaf.shape}{leaf.dtype}".encode())
        content.update(whole(leaf).tobytes())
    return content.hexdigest()
