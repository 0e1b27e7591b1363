"""The folder under ./runs that a run or a sweep gets if the user names none."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.manifest import code_version
from jaxformer.checkpoints.migration import as_hashed
from jaxformer.core import record
from jaxformer.parallel import hosts
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.training import branch
from jaxformer.training.config import Config
from jaxformer.training.inputs import corpus_of


def name_of(spec: Any, otherwise: str) -> str:
    """The name of a config or an experiment, if it was given as NAME or FILE, perhaps with :ARGUMENTS."""
    return Path(os.fspath(spec).partition(":")[0]).stem if isinstance(spec, str | os.PathLike) else otherwise


def default_run_folder(spec: Any, config: Config, opened: OpenedModels, start_from: str | None) -> Path:
    origin = (
        branch.origin_of(None, start_from, config, opened, corpus_of(config, opened).hashes) if start_from else None
    )
    question = [as_hashed(record.identity(config)), origin and origin.checkpoint]
    return default_folder(name_of(spec, "run"), question, [(config, opened)], _dtype_of_run)


def default_folder(
    name: str, question: Any, runs: Sequence[tuple[Config, OpenedModels]], dtype_in: Callable[[Path], str | None]
) -> Path:
    """It is named by everything that could make it stale, so a change leads to a fresh one."""
    inputs = {
        record.digest([corpus_of(config, opened).hashes, config.user_source, opened.identities(config.cache)])
        for config, opened in runs
    }
    code = code_version()["sha256"] if code_version()["checkout"] else None
    usual = Path("runs", f"{name}-{record.digest([question, sorted(inputs), code])[:8]}")
    if any(config.model.dtype != "float32" for config, _ in runs):
        return usual
    # A question does not tell float32 from "auto", which may mean bfloat16 in the usual folder.
    apart = usual.with_name(f"{usual.name}-float32")
    return usual if dtype_in(usual) == "float32" and not hosts.run_on_main(apart.exists) else apart


def _dtype_of_run(folder: Path) -> str | None:
    return (hosts.run_on_main(RunFolder(folder).config) or {}).get("model.dtype")
