"""Telling a field that the user has set from one that has its default, even if the two values are equal."""

from typing import Any

from ml_collections import ConfigDict, FieldReference


class Default(FieldReference):
    """A default that a pretrained model may replace, as long as nobody has assigned to the field."""

    def __init__(self, value: Any) -> None:
        super().__init__(value, field_type=object)
        self.assigned = False

    def set(self, value: Any, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.assigned = True

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)


def unset_paths(config: ConfigDict, prefix: str = "") -> set[str]:
    paths = set()
    for key, value in config.items(preserve_field_references=True):
        if isinstance(value, ConfigDict):
            paths |= unset_paths(value, f"{prefix}{key}.")
        elif isinstance(value, Default) and not value.assigned:
            paths.add(prefix + key)
    return paths
