"""How a config field is declared: its default, its meaning, its limits and its role."""

import dataclasses
import inspect
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

from jaxformer.core import registry
from jaxformer.core.errors import UserError

MAX_SEED = 2**32 - 1


@dataclass(frozen=True)
class Field:
    """One config field: its default, its limits, and its role in compiling, naming and resuming a run."""

    default: Any
    doc: str = ""
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    traced: bool = False  # An argument of the compiled step: trials that differ in it share an executable.
    zero_is_structure: bool = False  # Traced only if it is not zero.
    execution: bool = False  # Says how a run executes, not what it computes, so it may change on resume.
    per_layer: bool = False  # Each layer of a model may have its own value.
    needs: str | None = None  # It has no effect while this field beside it has its default.
    decides_if: str | None = None  # An execution field still decides the result if this attribute of its section holds.
    former_default: Any = None  # A run's name leaves this value out too, so that stored trials keep their names.
    automatic: Any = None  # The value that lets the program choose. It agrees with whatever a run has stored.
    verbatim: bool = False  # A list of text in which white space counts.
    known_as: tuple[str, ...] = ()  # What other codebases call the field, for "Did you mean".
    kind: str | None = None  # The value is the name of a registered option of this kind.
    # The field holds entries that the user names, as in eval.sets.long.seq_len. This gives the fields of an entry.
    # Its value is the sorted pairs that were set, such as ("long.seq_len", 512).
    entry_fields: "Callable[[], Mapping[str, Field]] | None" = None
    type: Any = None
    name: str = ""

    @property
    def is_section(self) -> bool:
        return dataclasses.is_dataclass(self.type)

    @property
    def is_list(self) -> bool:
        return isinstance(self.default, tuple)

    def traces(self, value: Any) -> bool:
        """Whether the value is only an argument of the compiled step."""
        return self.traced and value is not None and bool(value or not self.zero_is_structure)


def setting(default: Any, doc: str = "", **facts: Any) -> Any:
    """Declares a dataclass field as a config field. `facts` are the limits and roles of `Field`."""
    return dataclasses.field(default=default, metadata={"field": Field(default, doc, **facts)})


def choice(kind: str, default: str | tuple[str, ...], doc: str, **facts: Any) -> Any:
    """Declares a field that names an option, or several if the default is a tuple.

    The typed config holds the options themselves, with their settings.
    """

    def make() -> Any:
        if isinstance(default, str):
            return registry.options(kind)[default]()
        return tuple(registry.options(kind)[name]() for name in default)

    return dataclasses.field(default_factory=make, metadata={"field": Field(default, doc, kind=kind, **facts)})


def derived(default: Any) -> Any:
    """Declares a field that validation fills in and users cannot set."""
    return dataclasses.field(default=default, repr=False, metadata={"derived": True})


def fields_of(cls: Any) -> tuple[Field, ...]:
    """The config fields of a section or an option. A plain dataclass field counts as one with no limits."""
    return _fields_of(cls)


@cache
def _fields_of(cls: Any) -> tuple[Field, ...]:
    # The schema names option classes only for the type checker, so its annotations are taken as written.
    hints = {} if registry.is_builtin(cls) else typing.get_type_hints(cls)
    found = []
    # A subclass that declares an inherited field again also decides its place.
    place = {name: index for index, name in enumerate(inspect.get_annotations(cls))}
    for field in sorted(dataclasses.fields(cls), key=lambda field: place.get(field.name, -1)):
        if not field.metadata.get("derived"):
            facts = field.metadata.get("field", Field(field.default))
            of_names = tuple[str, ...] if facts.is_list else str
            annotation = of_names if facts.kind else hints.get(field.name, field.type)
            found.append(dataclasses.replace(facts, name=field.name, type=annotation))
    return tuple(found)


def all_fields(cls: type, prefix: str = "") -> Iterator[tuple[str, Field]]:
    """Every leaf field under a section by its dotted path, with the settings of every registered option."""
    for field in fields_of(cls):
        if field.is_section:
            yield from all_fields(field.type, f"{prefix}{field.name}.")
            continue
        yield prefix + field.name, field
        for name, option in registry.options(field.kind).items() if field.kind else ():
            for path, inner in all_fields(option, f"{prefix}{name}."):
                yield path, dataclasses.replace(inner, per_layer=field.per_layer)


def split_traced(option: Any) -> tuple[Any, dict[str, Any]]:
    """Separates an option's structure from its traced numbers, and likewise for any option that it holds."""
    structure, numbers = {}, {}
    for field in fields_of(type(option)):
        if isinstance(value := getattr(option, field.name), registry.Option):
            structure[field.name], numbers[field.name] = split_traced(value)
        elif field.traces(value):
            structure[field.name], numbers[field.name] = 1.0, value
    return dataclasses.replace(option, **structure), numbers


def join_traced(option: Any, numbers: dict[str, Any]) -> Any:
    """The inverse of `split_traced`. Inside the compiled step, `numbers` are tracers."""
    joined = {name: join_traced(getattr(option, name), x) if isinstance(x, dict) else x for name, x in numbers.items()}
    return dataclasses.replace(option, **joined)


def needs_user_code(make: Callable[[], Iterable[Any]]) -> bool:
    """Whether the sections that `make` builds from stored fields have an option that is not built in."""
    try:
        return not all(registry.is_builtin(type(option)) for section in make() for option in chosen_options(section))
    except UserError:  # An option or a setting that is not registered.
        return True


def chosen_options(node: Any) -> Iterator[registry.Option]:
    """Every option that a section holds, at any depth."""
    for field in fields_of(type(node)):
        value = getattr(node, field.name)
        if field.is_section:
            yield from chosen_options(value)
        elif field.kind:
            for option in value if field.is_list else (value,):
                yield option
                yield from chosen_options(option)
