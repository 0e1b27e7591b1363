"""Building the cache entries that are missing, in this process or in several."""

import logging
import multiprocessing
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

from jaxformer import storage
from jaxformer.config import user_code
from jaxformer.config.schema import Config
from jaxformer.data import cache

logger = logging.getLogger(__name__)

QUIET_SECONDS = 2.0


class Job(NamedTuple):
    folder: Path
    build: Callable[[Path], cache.Facts]


def build_all(jobs: Sequence[Job], workers: int, config: Config, doing: str) -> list[cache.Facts]:
    """Each job's facts. A finished entry is kept whatever happens to the rest, so a second call goes on from there."""
    known = storage.each(cache.facts_of, [job.folder for job in jobs], storage.in_bucket(config.cache))
    missing = [job for job, facts in zip(jobs, known, strict=True) if facts is None]
    built, said = [], time.monotonic()
    for facts in _run(missing, min(workers, len(missing)), config):
        built.append(facts)
        if time.monotonic() - said > QUIET_SECONDS:
            logger.info("%s: %d of %d shards.", doing, len(jobs) - len(missing) + len(built), len(jobs))
            said = time.monotonic()
    new = iter(built)
    return [next(new) if facts is None else facts for facts in known]


def _run(jobs: Sequence[Job], workers: int, config: Config) -> Iterator[cache.Facts]:
    if workers <= 1:
        yield from (cache.ensure(*job) for job in jobs)
        return
    # A forked child would inherit JAX's locks without its threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (config.imports,))
    try:
        yield from pool.map(cache.ensure, *zip(*jobs, strict=True))
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(imports: Sequence[str]) -> None:
    def end_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=end_with_parent, daemon=True).start()
    user_code.run_imports(imports)
