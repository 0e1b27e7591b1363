"""The public interface as lines, which must keep the promises in interface.txt. Run this file to add the new ones."""

import argparse
import dataclasses
import inspect
import re
from pathlib import Path

import jaxformer
from jaxformer.cli import parser
from jaxformer.cli.config_reference import field_reference
from jaxformer.inference.model import LoadedModel

SNAPSHOT = Path(__file__).with_suffix(".txt")
# `load` returns one. The rest of it serves the package.
OF_LOADED = ("__call__", "config", "params", "tokenizer", "labels")
OF_TRAINER = ("init", "batch", "step", "model", "evaluate", "fit")


def of_function(name, function):
    """An optional argument can be added at the end. A required one changes the first line."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    is_required = {x.name: x.default is x.empty and x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters}
    yield f"{name} needs ({', '.join(key for key, required in is_required.items() if required)})"
    for place, each in enumerate(parameters):
        if each.default is not each.empty:
            yield f"{name} defaults to {each.name}={each.default!r}"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            yield f"{name} takes {each.name} by name"
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.POSITIONAL_ONLY):
            yield f"{name} takes {each.name} at {place}"
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes {each.kind.description} arguments"


def of_members(name, cls, members):
    fields = [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    for member in (member for member in members if member in fields or hasattr(cls, member)):
        value = getattr(cls, member, None)
        yield from of_function(f"{name}.{member}", value) if inspect.isfunction(value) else [f"{name} has {member}"]


def of_module(module):
    for short in module.__all__:
        name, value = f"{module.__name__}.{short}", getattr(module, short)
        if inspect.ismodule(value):
            yield from of_module(value)
        elif inspect.isclass(value) and issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-2])
        else:
            yield from of_function(name, value)
            if inspect.isclass(value):
                methods = [key for key, x in vars(value).items() if inspect.isfunction(x) and key[0] != "_"]
                yield from of_members(name, value, OF_TRAINER if value is jaxformer.Trainer else methods)


def of_fields():
    for entry in field_reference():
        name, takes = f"config {entry['path']}", entry["takes"]
        yield f"{name} = {entry['default']!r}"
        choices = re.split(", | or ", takes.removeprefix("one of ")) if takes.startswith("one of ") else []
        yield from (f"{name} may be {choice}" for choice in choices)
        yield from [f"{name} may change on resuming"] * entry["execution"]
        yield from [f"{name} may differ by layer"] * entry["per_layer"]


def of_command(command):
    actions = [action for action in command._actions if action.dest != "help"]
    places = [action for action in actions if not action.option_strings]
    needed = (
        action.option_strings[0] if action.option_strings else action.dest for action in actions if action.required
    )
    yield f"{command.prog} needs ({', '.join(needed)})"
    for action in actions:
        if isinstance(action, argparse._SubParsersAction):
            yield from (line for each in action.choices.values() for line in of_command(each))
            continue
        kind = type(action).__name__.strip("_").removesuffix("Action")
        facts = {"nargs": action.nargs, "type": getattr(action.type, "__name__", None), "default": action.default}
        told = "".join(f" {key}={value!r}" for key, value in facts.items() if value is not None)
        for flag in action.option_strings or [f"argument {places.index(action)}"]:
            yield f"{command.prog} {flag}: {kind}{told}"
            yield from (f"{command.prog} {flag} may be {choice}" for choice in action.choices or ())


def current():
    return {
        *of_module(jaxformer),
        *of_members("LoadedModel", LoadedModel, OF_LOADED),
        *of_fields(),
        *of_command(parser.whole_parser()),
    }


def broken(before, now):
    """The lines that are gone. To need fewer arguments than before breaks nothing."""

    def needs(line):
        name, _, arguments = line.partition(" needs (")
        return name, set(re.findall(r"[\w-]+", arguments))

    needed = dict(needs(line) for line in now if " needs (" in line)
    gone = {line: needs(line) for line in before - now}
    return sorted(line for line, (name, then) in gone.items() if not (name in needed and needed[name] <= then))


def promised():
    return set(SNAPSHOT.read_text(encoding="utf-8").splitlines())


if __name__ == "__main__":
    SNAPSHOT.touch()
    SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(promised() | current())), encoding="utf-8")
