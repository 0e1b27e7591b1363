"""A stage's weights as the next stage's pretrained model, before they exist, so that every arm is checked first."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from jaxformer.adaptation.arrays import declared_by
from jaxformer.checkpoints.manifest import describe_model
from jaxformer.core import record
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.opening import Pretrained, identities, of_run, open_model
from jaxformer.training.config import Config
from jaxformer.training.precision import describe_precision
from jaxformer.training.setup import corpus_of


@dataclass(frozen=True, eq=False)
class Promised:
    name: str  # Of the stage's folder.
    model: ModelConfig
    sha256: str  # Of everything that decides the weights.
    workdir: Path = Path()

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {path: own.shape for path, own in declared_by(self.model).items()}

    def read(self, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        return self._kept.read(wanted)

    def address(self) -> str:
        return self._kept.address()

    @cached_property
    def _kept(self) -> Any:
        return open_model(str(self.workdir / self.name)).weights

    def identity(self, cache: Path) -> dict[str, str]:
        return {"sha256": self.sha256}


def result_of(stage: Config, name: str, trained: bool) -> Pretrained:
    """A stage that is left out passes on its architecture and its tokenizer, and whatever weights it was given."""
    corpus = corpus_of(stage)
    facts = {"model": describe_model(corpus.task), "hashes": corpus.hashes, "precision": describe_precision(stage)}
    sha256 = record.digest([name, corpus.hashes, stage.user_source, identities(stage)])
    weights = Promised(name, corpus.task.model, sha256)
    model = of_run(f"../{name}", record.to_flat(stage), facts, corpus.tokenizer_model, weights)
    if trained:
        return model
    given = stage.base or dataclasses.replace(model, weights=None, hashes={})
    return dataclasses.replace(
        given,
        spec=f"{name} (untrained)",
        fields=model.fields,
        tokenizer_model=model.tokenizer_model,
        not_chosen=model.not_chosen,
    )


def within(config: Config, workdir: Path) -> Config:
    """The config, knowing where its stage's weights will be."""
    if not (config.base and isinstance(config.base.weights, Promised)):
        return config
    base = dataclasses.replace(config.base, weights=dataclasses.replace(config.base.weights, workdir=workdir))
    others = tuple((name, base if other is config.base else other) for name, other in config.others)
    return dataclasses.replace(config, base=base, others=others)
