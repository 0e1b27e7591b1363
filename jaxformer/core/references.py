"""What the names in the user's files refer to, and what running each statement may change."""

import ast
import builtins
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property

from jaxformer.core import side_effects
from jaxformer.core.statements import Module, Name, Statement, Use

_IMMUTABLE = (ast.Constant, ast.Tuple, ast.BinOp, ast.UnaryOp, ast.Name, ast.operator, ast.unaryop, ast.Load)
_HOOKS = ("__init_subclass__", "__set_name__")  # Python calls these when another class is defined.


@dataclass
class Target:
    """All that a name may stand for."""

    statements: set[Statement] = field(default_factory=set)
    foreign: set[Name] = field(default_factory=set)  # In libraries, or built in.
    is_module: bool = False  # One of the user's, as a whole.

    @cached_property
    def definitions(self) -> set[Statement]:
        return {each for each in self.statements if not each.is_alias}


@dataclass
class Effects:
    on_anything: bool = False
    on: set[Statement] = field(default_factory=set)  # Those whose objects may be changed.


class References:
    def __init__(self, modules: Iterable[Module]) -> None:
        self.modules = {module.file: module for module in modules}
        self.statements = [each for module in self.modules.values() for each in module.statements]
        self._by_last_name: dict[str, list[Module]] = defaultdict(list)
        self._in_package: dict[Name, list[Module]] = defaultdict(list)
        for module in self.modules.values():
            self._by_last_name[module.name[-1]].append(module)
            for depth in range(1, len(module.name)):
                self._in_package[module.name[:depth]].append(module)
        self.target, self.modules_in, self.targets = cache(self._target), cache(self._modules_in), cache(self._targets)
        self._is_constant = cache(self._is_immutable)
        self._on_import: dict[Statement, Effects] = {}

    def _targets(self, statement: Statement) -> tuple[tuple[Use, Target], ...]:
        return tuple((use, self.target(statement.file, use.name)) for use in dict.fromkeys(statement.uses))

    def _modules_in(self, name: Name) -> list[tuple[Module, Name]]:
        """The user's modules that a dotted name leads through, each with the rest of the name.

        A file is named from whichever folder it was found in, so `lab.tables` may be tables.py, and the reverse.
        """
        found: list[tuple[Module, Name]] = [(module, ()) for module in self._in_package.get(name, ())]
        is_library = side_effects.is_quiet_on_import(name)
        for end in range(1, len(name) + 1) if name[:1] != ("jaxformer",) else ():
            for module in self._by_last_name.get(name[end - 1], ()):
                own, head = module.name, name[:end]
                if own[-end:] == head or (head[-len(own) :] == own and not is_library):
                    found.append((module, name[end:]))
        return found

    def registered_as(self, statement: Statement) -> list[tuple[str, str]]:
        """(kind, name) for each `@register("kind", "name")` on a top-level class."""
        return [use.arguments for use, target in self.targets(statement) if _registers(statement, use, target)]

    def possible_option_names(self) -> set[str]:
        """The names that the code may register. If `register` is not given two literals, that is any of its strings."""
        uses = (each for statement in self.statements for each in self.targets(statement))
        # From any of our modules, since saved code may import it from where it once was.
        calls = [use.arguments for use, to in uses if any(x[:1] + x[-1:] in side_effects.REGISTER for x in to.foreign)]
        named = [each[1] for each in calls if len(each) == 2 and isinstance(each[1], str)]
        return set(named).union(*(each.words for each in self.statements if len(named) < len(calls)))

    def effects(self, statement: Statement) -> Effects:
        """Of importing it, and those that it evidently has if some other file of the user's calls it."""
        on_import = self._effects_on_import(statement)
        found = Effects(on_import.on_anything, set(on_import.on))
        found.on_anything |= any(name.startswith("__") for name in statement.binds)  # Such as __all__ or __getattr__.
        found.on_anything |= bool(statement.loads) and self._loads_unknown(statement, only_on_import=True)
        for use, target in self.targets(statement):
            if use.role == "store" or (use.name[1:] and side_effects.may_change(use.name[-1])):
                found.on |= {each for each in target.definitions if not self._is_constant(each)}
            if use.role == "store":
                found.on_anything |= use.name[0] in self.modules[statement.file].aliases
            elif not _registers(statement, use, target):
                found.on_anything |= any(map(side_effects.changes_settings, target.foreign))
        return found

    def _loads_unknown(self, statement: Statement, only_on_import: bool = False) -> bool:
        if only_on_import and isinstance(statement.node, ast.FunctionDef | ast.ClassDef):
            return False
        return not all(side_effects.is_quiet_on_import(name) or any(self.modules_in(name)) for name in statement.loads)

    def _effects_on_import(self, statement: Statement) -> Effects:
        if statement not in self._on_import:
            self._on_import[statement] = Effects()  # A statement may refer to itself.
            self._on_import[statement] = self._of_running(statement)
        return self._on_import[statement]

    def _of_running(self, statement: Statement) -> Effects:
        """What a changed object is cannot be told. So it may be any that the running code can get hold of."""
        uses = [(use, target) for use, target in self.targets(statement) if use.on_import]
        uses = [(use, target) for use, target in uses if not _registers(statement, use, target)]
        operations = {each for each in statement.operations if each.on_import}
        if not (operations or any(self._runs_code(statement, *each) for each in uses)):
            return Effects()
        is_definition = isinstance(statement.node, ast.FunctionDef | ast.ClassDef)
        if is_definition and not any(use.role == "decorator" and not _only_wraps(target) for use, target in uses):
            uses = [(use, target) for use, target in uses if use.role != "base" or self._has_hook(target)]
            pending = list(uses)
        else:  # Its own functions may be called.
            pending, operations = list(self.targets(statement)), set(statement.operations)
        reached, held, foreign = {statement}, set[Statement](), set[Name]()
        changes = escapes = isinstance(statement.node, ast.FunctionDef) and self._loads_unknown(statement)
        while pending and not escapes:
            use, target = pending.pop()
            if use.role == "annotation" or (use.role == "decorator" and target.foreign & side_effects.REGISTER):
                continue
            is_called = use.role in ("call", "decorator")
            if is_called:
                escapes |= not all(side_effects.only_computes(name, use.arguments) for name in target.foreign)
            else:
                foreign |= target.foreign | ({("jaxformer",)} if target.is_module else set())
            for each in target.definitions:
                is_plain_call = is_called and _is_function_or_class(each) and use.name[-1] in each.binds
                if is_called and not is_plain_call:
                    changes |= not (use.name[1:] and side_effects.only_reads(use.name[-1]))
                    escapes |= side_effects.writes_file(use.name[-1])
                if not (self._is_constant(each) or (is_plain_call and _is_stateless(each))):
                    held.add(each)
                if each not in reached:
                    reached.add(each)
                    pending += self.targets(each)
                    operations |= each.operations
                    escapes |= self._loads_unknown(each)
        kinds = {each.kind for each in operations if not side_effects.only_reads(each.method)}
        escapes |= "global" in kinds or any(side_effects.writes_file(each.method) for each in operations)
        escapes |= any(word in each.words for each in reached for word in ("__class__", "__dict__", "__globals__"))
        foreign = {name for name in foreign if name[0] != "builtins" or not side_effects.is_plain_value(name)}
        if "set_attribute" in kinds:
            escapes |= bool(foreign)
        if kinds or changes:
            return Effects(escapes or not all(map(side_effects.is_plain_value, foreign)), held)
        # A library's function that is only passed on may be called by the one that gets it.
        return Effects(
            escapes or any(name[0] != "jaxformer" and not side_effects.is_plain_value(name) for name in foreign)
        )

    def _runs_code(self, statement: Statement, use: Use, target: Target) -> bool:
        if use.role in ("call", "decorator"):
            return not _only_wraps(target)
        if use.role == "base":
            return self._has_hook(target) or not all(
                name[0] == "builtins" or side_effects.is_quiet_on_import(name) for name in target.foreign
            )
        # An object that changes when it is used, such as a generator, needs no call.
        made = [each for each in target.definitions if not _is_function_or_class(each)]
        return any(self._has_state(each) for each in made) and not _is_function_or_class(statement)

    def _has_state(self, statement: Statement) -> bool:
        effects = self._effects_on_import(statement)
        is_changed = any(each.kind == "change" and each.on_import for each in statement.operations)
        return is_changed or any(isinstance(each.node, ast.ClassDef) for each in effects.on)

    def _has_hook(self, target: Target, seen: frozenset[Statement] = frozenset()) -> bool:
        return any(
            not isinstance(each.node, ast.ClassDef)
            or each.node.keywords
            or any(getattr(node, "name", "") in _HOOKS for node in each.node.body)
            or any(use.role == "base" and self._has_hook(base, seen | {each}) for use, base in self.targets(each))
            for each in target.definitions - seen
        )

    def _is_immutable(self, statement: Statement, seen: frozenset[Statement] = frozenset()) -> bool:
        node = statement.node
        if not (isinstance(node, ast.Assign | ast.AnnAssign) and node.value) or statement in seen:
            return False
        values = [target for use, target in self.targets(statement) if use.role != "annotation"]
        return all(isinstance(each, _IMMUTABLE) for each in ast.walk(node.value)) and all(
            not target.foreign and all(self._is_immutable(each, seen | {statement}) for each in target.definitions)
            for target in values
        )

    def _target(self, file: str, name: Name) -> Target:
        target, module = Target(), self.modules[file]
        self._follow(module, name, target, set())
        is_found = target.foreign or target.is_module or not all(each.is_alias for each in target.statements)
        if not is_found or (name[0] not in module.aliases and (hasattr(builtins, name[0]) or name[0].startswith("__"))):
            target.foreign = {("builtins", *name)}  # Or made in some way that cannot be seen.
        return target

    def _follow(self, module: Module, name: Name, target: Target, seen: set[tuple[str, Name]]) -> None:
        if (module.file, name) in seen or len(name) > 32:  # Imports may go in a circle.
            return
        seen.add((module.file, name))
        if not name:
            target.is_module = True
            target.statements.update(module.statements)
            for other, rest in (
                x for names in module.aliases.values() for name in names for x in self.modules_in(name)
            ):
                self._follow(other, rest, target, seen)
            return
        if name[0].startswith("__") and len(seen) > 1:  # Such as tables.__dict__.
            self._follow(module, (), target, seen)
        target.statements.update(module.binders.get(name[0], ()), module.binders.get("*", ()))
        imported = [((*each, *name[1:]), False) for each in module.aliases.get(name[0], ())]
        imported += [((*each, *name), name[0] in module.binders) for each in module.aliases.get("*", ())]
        for full, is_defined_here in imported:
            inside = list(self.modules_in(full))
            for other, rest in inside:
                self._follow(other, rest, target, seen)
            # A library may have the name of one of the user's files.
            if (not inside or side_effects.is_quiet_on_import(full)) and not is_defined_here:
                target.foreign.add(full)


def _registers(statement: Statement, use: Use, target: Target) -> bool:
    if not (use.role == "decorator" and isinstance(statement.node, ast.ClassDef) and use.on_import):
        return False
    is_named = len(use.arguments) == 2 and all(isinstance(each, str) for each in use.arguments)
    return is_named and bool(target.foreign & side_effects.REGISTER) and not target.definitions


def _only_wraps(target: Target) -> bool:
    return not target.definitions and all(map(side_effects.is_wrapper, target.foreign))


def _is_function_or_class(statement: Statement) -> bool:
    return isinstance(statement.node, ast.FunctionDef | ast.ClassDef)


def _is_stateless(statement: Statement) -> bool:
    """A decorator may keep a cache, and a default value lives on from call to call."""
    node = statement.node
    if not isinstance(node, ast.FunctionDef) or node.decorator_list:
        return False
    return all(
        isinstance(each, ast.Constant | ast.Name | None) for each in (*node.args.defaults, *node.args.kw_defaults)
    )
