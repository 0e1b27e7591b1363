"""The code that can decide what an option makes of the data, for cache keys. An objective's loss is no part of it.

It starts from all the source, and leaves out only definitions that nothing in the rest names. Names are matched by
their spelling, so a doubt keeps code in. Code that may reach a definition without naming it keeps everything in.
"""

import ast
import re
from collections.abc import Iterator
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from jaxformer.core import user_code
from jaxformer.core.live_code import describe_live
from jaxformer.core.record import digest, to_flat
from jaxformer.core.settings import fields_of
from jaxformer.core.shipped import PACKAGE
from jaxformer.training.config import Config

# Ways to reach a definition, or to read a setting, without its name. "self" stands for passing the option on whole.
INDIRECT = frozenset(
    """self getattr attrgetter methodcaller getmembers globals locals vars eval exec asdict astuple import_module
    __import__ __dict__ __doc__ __file__ __getattribute__ __subclasses__ __init_subclass__ metaclass""".split()
)
# Calls and decorators that change nothing but the name they are bound to. Each is a name, or a library's.
HARMLESS = frozenset(
    """register dataclass setting field Role property cached_property staticmethod classmethod cache lru_cache partial
    jax jnp optax math""".split()
)
# Those names are believed only if a file has them from Python itself or from one of these.
LIBRARIES = frozenset(["jaxformer", "dataclasses", "functools", "jax", "optax", "math"])
_BUILT_IN = "jaxformer/objectives/"


class _Fingerprint(NamedTuple):
    code: str
    attributes: frozenset[str] | None  # Those that the code may read. None: any.
    users_attributes: frozenset[str]  # Those that the user's part of it names.


class _Statement(NamedTuple):
    """One at the top level of a file, or of a class in the option's ancestry. An attribute is written `.name`."""

    text: str
    defines: frozenset[str]  # Empty if it may have other effects, so that it always counts.
    uses: frozenset[str]


def of_class(cls: type) -> str:
    """The user's code behind an option, with all of its methods, but without other options in the same files."""
    return _fingerprint(_items(user_code.source_of(cls)), _ancestry(cls), frozenset(), frozenset()).code


def of_objective(config: Config, *methods: str) -> tuple[str, dict[str, Any]]:
    """A hash of the code that these methods of the objective can run, and the settings and fields that they read."""
    objective = config.objective.name
    code, read, named = _of_methods(type(objective), methods)
    names = [field.name for field in fields_of(type(objective)) if read is None or field.name in read]
    # A model has properties that are worked out from its fields, so to name it is to read them all.
    fields = {
        path: value
        for path, value in to_flat(config).items()
        if {path.partition(".")[0], "model" if path.startswith("model.") else path.rpartition(".")[2]} <= named
    }
    return code, {name: getattr(objective, name) for name in names} | fields


def _of_methods(objective: type, methods: tuple[str, ...]) -> _Fingerprint:
    source, ancestry = user_code.source_of(objective), _ancestry(objective)
    used, live = frozenset(f".{name}" for name in methods), f"{objective.__name__}.txt"
    while True:
        shown = source | ({live: _live(objective, used)} if live in source else {})
        found = _fingerprint(_objectives() + _items(shown), ancestry, ancestry, used)
        if found.attributes is None:
            return found._replace(code=digest([_objectives(), source]))
        if live not in source or used == (used := used | {f".{name}" for name in found.attributes}):
            return found


def _live(cls: type, used: frozenset[str]) -> str:
    """Of a class from a script or a notebook, the members that are used and the values that they read."""
    unused = [f"{base.__name__}.{name}" for base in cls.__mro__ for name in vars(base) if f".{name}" not in used]
    return re.sub(r"\n+", "\n", describe_live(cls, unused)).strip()


def _ancestry(cls: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in cls.__mro__)


def _items(source: user_code.Source) -> tuple[tuple[str, str], ...]:
    return tuple(sorted(source.items()))


@cache
def _objectives() -> tuple[tuple[str, str], ...]:
    files = PACKAGE.glob("objectives/*.py")
    return _items({f"{_BUILT_IN}{file.name}": file.read_text("utf-8") for file in files})


@lru_cache(64)
def _fingerprint(
    files: tuple[tuple[str, str], ...], classes: frozenset[str], opened: frozenset[str], used: frozenset[str]
) -> _Fingerprint:
    """`classes` and `used` are where it starts. The `opened` classes count member by member, and others whole."""
    statements = [(name, each) for name, text in files for each in _statements(name, text, opened)]
    names = set(classes | used)
    while True:
        kept = [(name, each) for name, each in statements if not each.defines or each.defines & names]
        if (more := set().union(*(each.uses for _, each in kept))) <= names:
            break
        names |= more
    is_indirect = {name.lstrip(".") for name in names - {".eval"}} & INDIRECT  # That one is the config's section.
    users = [each for name, each in (statements if is_indirect else kept) if not name.startswith(_BUILT_IN)]
    named = _attributes(set().union(*(each.uses for each in users)))
    if is_indirect:
        return _Fingerprint(digest(files), None, named)
    return _Fingerprint(digest([(name, each.text) for name, each in kept]), _attributes(names), named)


def _attributes(names: set[str]) -> frozenset[str]:
    return frozenset(name[1:] for name in names if name.startswith("."))


def _statements(name: str, text: str, opened: frozenset[str]) -> list[_Statement]:
    if not name.endswith(".txt"):
        return _of_file(text, frozenset(each for each in opened if each in text))
    # From `describe_live`: methods as text, or as bytecode with a list of its names.
    words = set(re.findall(r"\w+", re.sub(r"\bself\.|(?<=def )(\w+)\(\s*self\b", r"\1.", text)))
    attributes = {f".{word}" for word in re.findall(r"[.'](\w+)", text)}
    return [_Statement(text, frozenset(), frozenset((words if opened else words - {"self"}) | attributes))]


@lru_cache(256)
def _of_file(text: str, opened: frozenset[str]) -> list[_Statement]:
    lines, found = text.split("\n"), list[_Statement]()
    harmless = _harmless_in(tree := ast.parse(text))
    for node in filter(_has_effect, tree.body):
        if isinstance(node, ast.Import | ast.ImportFrom):
            found += _imported(node)
        elif isinstance(node, ast.ClassDef) and node.name in opened:
            header: list[ast.AST] = [*node.decorator_list, *node.bases, *node.keywords]
            uses = frozenset(name for part in header for name in _uses(part))
            found.append(_Statement(f"class {node.name}: {[ast.unparse(part) for part in header]}", frozenset(), uses))
            found += [_statement(member, lines, harmless, node.name) for member in filter(_has_effect, node.body)]
        else:
            found.append(_statement(node, lines, harmless))
    return found


def _imported(node: ast.Import | ast.ImportFrom) -> Iterator[_Statement]:
    origin = f"{'.' * node.level}{node.module}" if isinstance(node, ast.ImportFrom) else ""
    for alias in node.names:
        bound = alias.asname or alias.name.partition(".")[0]
        defines = frozenset(() if bound == "*" else (bound, f".{bound}"))
        yield _Statement(f"{origin} import {ast.unparse(alias)}", defines, frozenset([alias.name]))


def _statement(node: ast.stmt, lines: list[str], harmless: frozenset[str], owner: str = "") -> _Statement:
    bound, uses = _bound(node, harmless), set(_uses(node))
    if any(name.startswith("__") and name != "__call__" for name in bound):  # Python calls these unnamed.
        bound = []
    if not owner:
        uses.discard("self")
    elif not isinstance(node, ast.FunctionDef):  # In a class's body, a plain name may be another member's.
        uses |= {f".{name}" for name in uses if not name.startswith(".")}
    else:
        header = [*node.decorator_list, *node.args.defaults, *filter(None, node.args.kw_defaults)]
        uses |= {f".{name.lstrip('.')}" for part in header for name in _uses(part)}
    first = min(each.lineno for each in [node, *getattr(node, "decorator_list", [])])
    text = "\n".join([owner, *lines[first - 1 : node.end_lineno]])
    return _Statement(text, frozenset([f".{name}" for name in bound] + ([] if owner else bound)), frozenset(uses))


def _has_effect(node: ast.stmt) -> bool:
    """A docstring has none."""
    return not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _harmless_in(tree: ast.Module) -> frozenset[str]:
    """Without the names to which the file gives a meaning of its own, as with its own `register`."""
    names = set(HARMLESS | LIBRARIES)
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.discard(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.discard(node.id)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                origin = alias.name if isinstance(node, ast.Import) else "." * node.level + (node.module or "")
                if origin.partition(".")[0] not in LIBRARIES:
                    names -= names if alias.name == "*" else {alias.asname or alias.name.partition(".")[0]}
    return frozenset(names)


def _bound(node: ast.stmt, harmless: frozenset[str]) -> list[str]:
    """The names that a statement defines, if that is all it does."""
    is_harmless = partial(_is_harmless, harmless)
    if isinstance(node, ast.FunctionDef):
        return [node.name] if all(map(is_harmless, node.decorator_list)) else []
    if isinstance(node, ast.ClassDef):
        members = all(_bound(member, harmless) for member in filter(_has_effect, node.body))
        return [node.name] if members and all(map(is_harmless, node.decorator_list)) else []
    if not isinstance(node, ast.Assign | ast.AnnAssign):
        return []
    targets = node.targets if isinstance(node, ast.Assign) else [node.target]
    parts = [part for target in targets for part in (target.elts if isinstance(target, ast.Tuple) else [target])]
    names = [part.id for part in parts if isinstance(part, ast.Name)]
    effects = (each for each in ast.walk(node) if isinstance(each, ast.Call | ast.NamedExpr))
    return names if len(names) == len(parts) and all(map(is_harmless, effects)) else []


def _is_harmless(harmless: frozenset[str], node: ast.expr) -> bool:
    path = ast.unparse(node.func if isinstance(node, ast.Call) else node)
    name = re.sub(r"^(jaxformer|dataclasses|functools)\.", "", path).partition(".")[0]
    wrapped = node.args[:1] if isinstance(node, ast.Call) and name == "partial" else []  # A decorator would call it.
    return path.partition(".")[0] in harmless and name in HARMLESS and all(_is_harmless(harmless, x) for x in wrapped)


def _uses(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        if not isinstance(node.ctx, ast.Store):
            yield node.id
        return
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Attribute):
        yield f".{node.attr}"
        children = [] if getattr(node.value, "id", None) == "self" else children
    elif isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("getattr", "hasattr") and node.args[1:]:
        if isinstance(name := node.args[1], ast.Constant):
            yield f".{name.value!s}"
            children.remove(node.func)
    elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
        yield node.target.id
    elif isinstance(node, ast.alias):
        yield node.name
    elif isinstance(node, ast.keyword) and node.arg == "metaclass":
        yield node.arg
    elif isinstance(node, ast.FunctionDef):
        children = [child for child in children if child is not node.returns]
        yield from {node.name} & {"__init_subclass__"}
    elif isinstance(node, ast.arg):  # Its annotation does not run with the function.
        return
    for child in children:
        yield from _uses(child)
