"""prompt.template: Jinja over a record's fields."""

from functools import lru_cache
from typing import Any

import jinja2
from jinja2 import meta
from jinja2.sandbox import ImmutableSandboxedEnvironment

from jaxformer.core.errors import UserError


def as_text(value: Any) -> str:
    """Nothing for a null, and a list of sentences as one text."""
    return " ".join(map(as_text, value)) if isinstance(value, list) else "" if value is None else str(value)


@lru_cache(32)
def compiled_template(template: str) -> tuple[jinja2.Template, list[str]]:
    """And its variables. A shell passes \\n on as two characters, which stand for a line break here."""
    environment = ImmutableSandboxedEnvironment(
        undefined=jinja2.StrictUndefined, keep_trailing_newline=True, finalize=as_text
    )
    template = template.replace("\\n", "\n")
    try:
        return environment.from_string(template), sorted(meta.find_undeclared_variables(environment.parse(template)))
    except jinja2.TemplateError as error:
        raise UserError(f"prompt.template is no Jinja template: {error}.") from None
