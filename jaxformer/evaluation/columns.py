"""A run is scored on the columns that it was trained on, wherever a file has them."""

import contextlib
from collections.abc import Iterable, Mapping
from dataclasses import replace

from jaxformer.core.errors import UserError
from jaxformer.data.config import RecordFields
from jaxformer.data.folders import for_use
from jaxformer.data.records import ABSENT, Keyed, Role, plain_name
from jaxformer.evaluation.records import parts_with
from jaxformer.evaluation.settings import EvalSettings


def with_trained_columns(
    config: EvalSettings, source: str, trained: Mapping[str, str], roles: Iterable[Role] = ()
) -> EvalSettings:
    """`trained` are the run's data.fields. Each is set if the user has not set it, and if that changes what is read."""
    changes = {}
    for role in roles or config.eval.task.roles(config):
        if (column := trained.get(role.name)) and not getattr(config.data.fields, role.name):
            present = _present(config, source, (column, *role.usual))
            usual = next((name for name in role.usual if name in present), "")
            is_dropped = column == ABSENT and usual and not role.required
            if is_dropped or (column in present and plain_name(column) != plain_name(usual)):
                changes[role.name] = column
    return replace(config, data=replace(config.data, fields=replace(config.data.fields, **changes)))


def _present(config: EvalSettings, source: str, columns: Iterable[str]) -> set[str]:
    """Those that the first record has."""
    config, present = replace(config, data=replace(config.data, fields=RecordFields())), set()
    for column in columns:
        # A file that cannot be read at all is refused when the task reads it.
        with contextlib.suppress(UserError, StopIteration):
            parts = parts_with(for_use(source, "score", config), config, [Role("column", (column,), "any")], False)
            if isinstance(next(document for part in parts for document in part.read()), Keyed):
                present.add(column)
    return present
