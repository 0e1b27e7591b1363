"""Where a command writes its page."""

import os
from pathlib import Path

from jaxformer import storage
from jaxformer.core.errors import UserError


def page_path(output: str | os.PathLike[str], endings: tuple[str, ...] = (".html", ".htm")) -> Path:
    """The file that --output names, in a folder that can be written to."""
    page, named = storage.path(output), ", ".join(ending for ending in endings if ending != ".htm")
    if page.is_dir() or page.suffix.lower() not in endings:
        raise UserError(f"--output={page} must name the page to write, a file that ends in {named}.")
    storage.make_folder(page.parent, "Write the page elsewhere with --output.")
    return page
