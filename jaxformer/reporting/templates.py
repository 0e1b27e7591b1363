"""The pages' templates. Whatever they are given stays text."""

import jinja2


def templates() -> jinja2.Environment:
    loader = jinja2.PackageLoader("jaxformer.reporting", ".")
    return jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
