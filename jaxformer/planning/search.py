"""Meshes, rematerialisation and micro-batches: all of them estimated, and the best few compiled."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.parallel.config import MeshConfig
from jaxformer.parallel.mesh import axis_sizes
from jaxformer.planning.estimate import Estimator
from jaxformer.planning.timing import score
from jaxformer.planning.usage import StepUsage, searched_fields
from jaxformer.training.config import Config
from jaxformer.training.mesh import check_fits_mesh

logger = logging.getLogger(__name__)

WANTED, MOST_TRIED = 2, 4  # Stop once so many fit, or so many have been compiled.
REMATS = ("none", "matmuls", "full")
MIN_RING_TOKENS = 512  # With fewer on a device, a ring has too little work to hide its hops.


def candidates(config: Config, estimator: Estimator, kept: Mapping[str, Any]) -> list[StepUsage]:
    """Every valid setting that uses all the devices and agrees with `kept`, best first by its estimate."""
    topology, found = estimator.topology, []
    cause = f"Make train.batch_size a multiple of {topology.chips}, and leave mesh.* to the search."
    for varied in _variations(config, topology.chips, kept):
        if any(kept.get(path, value) != value for path, value in searched_fields(varied).items()):
            continue
        try:
            check_fits_mesh(varied, sizes := axis_sizes(varied.mesh, topology.chips, topology.chip.kind))
        except UserError as error:
            cause = str(error)
            continue
        found.append(estimator(varied, sizes))
    if not found:
        raise UserError(
            f"No mesh spreads this model and train.batch_size={config.train.batch_size} over all {topology.chips}"
            f" devices of {topology.name}. {cause}"
        )
    return sorted(found, key=_rank)


def examine(ranked: list[StepUsage], measure: Callable[[StepUsage], StepUsage]) -> list[StepUsage]:
    """Measures the best that seem to fit, or else the smallest. A surprise corrects the estimates of the rest."""
    tried: list[StepUsage] = []
    waiting, correction = list(ranked), 1.0
    while waiting and len(tried) < MOST_TRIED and sum(each.fits for each in tried) < WANTED:
        likely = [each for each in waiting if correction * each.size <= each.topology.bytes_available]
        if not likely and any(each.fits for each in tried):
            break
        guess = likely[0] if likely else min(waiting, key=lambda each: each.size)
        waiting.remove(guess)
        logger.info("Trying %s", " ".join(f"{path}={value}" for path, value in guess.settings.items()))
        tried.append(measure(guess))
        if not tried[-1].fits:
            correction = max(correction, tried[-1].size / guess.size)
            if not likely:
                break
    return sorted(tried, key=lambda each: (0, *_rank(each)) if each.fits else (1, each.size))


def _rank(usage: StepUsage) -> tuple[float, int]:
    """The score leaves out the elementwise work that rematerialising repeats, so a tie goes to less of it."""
    return score(usage), REMATS.index(usage.config.model.remat)


def _variations(config: Config, count: int, kept: Mapping[str, Any]) -> Iterator[Config]:
    experts = math.gcd(count, *(layer.num_experts for layer in config.model.layers if layer.num_experts > 1))
    experts = experts if any(layer.num_experts > 1 for layer in config.model.layers) else 1
    rings = [size for size in _divisors(count) if size == 1 or config.data.seq_len // size >= MIN_RING_TOKENS]
    heads = math.gcd(count, config.model.num_heads)
    axes = {"mesh.expert": _divisors(experts), "mesh.context": rings, "mesh.tensor": _divisors(heads)}
    for expert, context, tensor, fsdp in itertools.product(
        *([kept[path]] if path in kept else sizes for path, sizes in axes.items()), _divisors(count)
    ):
        data, left = divmod(count, expert * context * tensor * fsdp)
        rows, spare = divmod(config.train.batch_size * context * tensor, count)
        if left or spare or not rows:
            continue
        mesh = MeshConfig(data=data, fsdp=fsdp, expert=expert, context=context, tensor=tensor)
        parts = [1] if config.objective.name.couples_examples else _divisors(rows)
        for remat, microbatches in itertools.product(REMATS, parts):
            model = dataclasses.replace(config.model, remat=remat)  # type: ignore[arg-type]
            train = dataclasses.replace(config.train, microbatches=microbatches)
            yield dataclasses.replace(config, mesh=mesh, model=model, train=train)


def _divisors(number: int) -> list[int]:
    return [size for size in range(1, number + 1) if number % size == 0]
