"""A precision of "auto" is settled once, and then stays with a run or a sweep."""

import dataclasses
from typing import Any

from jaxformer.parallel.config import Precision
from jaxformer.training.config import Config


def left_to_auto(config: Config) -> tuple[str, ...]:
    """The fields that the user did not choose, whether or not they have been settled since."""
    return tuple(name for name in Precision._fields if name in config.settled or getattr(config.model, name) == "auto")


def settle(config: Config, precision: Precision) -> Config:
    """The config with these values in the fields that the user did not choose."""
    changes = {name: getattr(precision, name) for name in left_to_auto(config)}
    return dataclasses.replace(config, model=dataclasses.replace(config.model, **changes), settled=tuple(changes))


def describe_precision(config: Config) -> dict[str, Any]:
    """The run's precision, as a manifest records it."""
    return Precision.of(config.model)._asdict() | {"auto": list(left_to_auto(config))}
