"""Named options. An option is a frozen dataclass: its fields are config fields, its methods are its behaviour."""

import dataclasses
import importlib
import logging
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from jaxformer.core import opened_files
from jaxformer.core.errors import UserError, suggestion

logger = logging.getLogger(__name__)

_PACKAGE = Path(__file__).resolve().parent.parent

# For each kind, its base class and the modules that register its built-in options. They are imported on first use, so
# that a process which only reads data never loads JAX.
KINDS = {
    "activation": ("layers.activations.Activation", ""),
    "attention": ("layers.options.Mixer", "layers.attention layers.attention_kinds.*"),
    "block": ("layers.block.Block", ""),
    "callback": ("training.callbacks.Callback", ""),
    "generator": ("data.generator.DataGenerator", "data.generators"),
    "head": ("models.OutputHead", "models.heads"),
    "hf_model": ("pretrained.hf.HfModel", "pretrained.hf.families.*"),
    "init": ("layers.init.Init", ""),
    "method": ("adaptation.Method", "adaptation.lora"),
    "mlp": ("layers.options.Mlp", "layers.mlp"),
    "model": ("models.Family", "models.transformers models.lstm models.speech models.vision"),
    "norm": ("layers.norms.Norm", ""),
    "objective": ("objectives.Objective", "objectives.*"),
    "optimizer": ("training.optimizers.Optimizer", "training.matrix_optimizers"),
    "position": ("layers.positions.Position", ""),
    "reward": ("rewards.Reward", "rewards.answers rewards.form rewards.model"),
    "sampler": ("inference.samplers.Sampler", ""),
    "schedule": ("training.schedules.Schedule", ""),
    "source": ("data.sources.Source", "data.puzzles rag.cited"),
    "task": ("evaluation.EvalTask", "evaluation.tasks.* rag.task"),
    "tokenizer": ("tokenization.TokenizerKind", "tokenization.*"),
}

# Built-in names that a user's file may have taken first. The user's option wins, so that an upgrade breaks no file.
NEWER_NAMES = frozenset(
    {
        *("gated_deltanet", "mamba2", "transformer_xl", "generated", "soap", "normuon", "inverse_sqrt"),
        *("qwen3", "qwen3_moe", "qwen3_next", "gemma2", "gemma3", "gemma3_text", "olmo2", "gpt_neox", "phi3"),
        *("smollm3", "modernbert", "bart", "dinov2", "longrope", "geglu_exact", "zero_centered_rmsnorm"),
        *("grpo", "reward", "puzzles"),
    }
)


class Option:
    """The base of everything that a config picks by name."""

    option_name: ClassVar[str]

    def check(self) -> None:
        """Raises UserError if the settings contradict each other."""


OptionType = TypeVar("OptionType", bound=type[Option])
_options: dict[str, dict[str, Any]] = {kind: {} for kind in KINDS}


def register(kind: str, name: str) -> Callable[[OptionType], OptionType]:
    """Makes the decorated class the option `name` of a kind, such as "position" or "optimizer"."""
    if kind not in KINDS:
        raise UserError(f"There is no kind of option called {kind!r}. The kinds are: {', '.join(KINDS)}.")
    if not name.isidentifier() and kind != "hf_model":  # These use the names from transformers, such as xlm-roberta.
        raise UserError(f"The {kind} name {name!r} is part of config paths: use letters, digits and underscores.")

    def add(cls: OptionType) -> OptionType:
        if not isinstance(cls, type):
            raise UserError(f"The {kind} {name!r} must be a class: a subclass of jaxformer.{KINDS[kind][0]}.")
        if "__dataclass_params__" not in vars(cls):
            dataclasses.dataclass(frozen=True)(cls)
        if not is_builtin(cls):
            _check_user_option(kind, name, cls)
            opened_files.watch(cls.__module__)
        cls.option_name = name
        _options[kind][name] = cls
        return cls

    return add


def options(kind: str) -> dict[str, Any]:
    """Every registered class of a kind, by name."""
    _base_class(kind)
    return dict(sorted(_options[kind].items()))  # Or the order would depend on what was imported first.


def lookup(kind: str, name: str, place: str) -> Any:
    """The class registered as `name`. `place` says where the user wrote that name."""
    known = options(kind)
    if name not in known:
        raise UserError(
            f"{place}: there is no {kind} called {name!r}.{suggestion(name, known)} Choose from {', '.join(known)},"
            " or list the file that registers it in the config's imports."
        )
    return known[name]


def is_builtin(cls: type) -> bool:
    return cls.__module__.startswith("jaxformer.")


@cache
def _base_class(kind: str) -> Any:
    base, built_in = KINDS[kind]
    for pattern in built_in.split():
        for file in sorted(_PACKAGE.glob(f"{pattern.replace('.', '/')}.py")):
            importlib.import_module(
                ".".join(file.relative_to(_PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
            )
    module, _, name = f"jaxformer.{base}".rpartition(".")
    return getattr(importlib.import_module(module), name)


def _check_user_option(kind: str, name: str, cls: Any) -> None:
    if not issubclass(cls, _base_class(kind)):
        raise UserError(f"The {kind} {name!r} must be a subclass of jaxformer.{KINDS[kind][0]}.")
    if not cls.__dataclass_params__.frozen:
        raise UserError(f"The {kind} {name!r} must be declared with @dataclass(frozen=True).")
    for field in dataclasses.fields(cls):
        if field.default is dataclasses.MISSING:
            raise UserError(f"The setting {field.name} of the {kind} {name!r} needs a default value.")
    previous = _options[kind].get(name)
    if previous and is_builtin(previous) and name not in NEWER_NAMES:
        raise UserError(f"jaxformer already has a {kind} called {name!r}. Register yours under another name.")
    if previous and previous.__module__ != cls.__module__:
        logger.warning("The %s %r of %s replaces that of %s.", kind, name, cls.__module__, previous.__module__)
