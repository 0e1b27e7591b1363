"""Everything that a run needs, made and checked before its folder is touched."""

from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import jax
from jax.sharding import Mesh

from jaxformer import storage
from jaxformer.checkpoints import manifest
from jaxformer.checkpoints.stored import Arrays
from jaxformer.core import record
from jaxformer.core.errors import UserError, from_extra
from jaxformer.core.validate import flatten
from jaxformer.data.batches import TrainingBatches, blank_batch
from jaxformer.data.corpus import Corpus, prepare
from jaxformer.data.examples import Batch
from jaxformer.data.rows import Rows
from jaxformer.evaluation.direction import direction
from jaxformer.evaluation.loss import derived_names, held_out_metrics
from jaxformer.kernels import results
from jaxformer.kernels.choice import Choice
from jaxformer.models.config import ModelConfig
from jaxformer.models.precision import resolved
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features
from jaxformer.parallel import hosts, runtime, spanning
from jaxformer.parallel.config import Precision
from jaxformer.parallel.target import target_of
from jaxformer.pretrained.adapted import hash_of
from jaxformer.pretrained.frozen import Frozen, arrays_of, keep, read_frozen
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.pretrained.weight_matching import to_read
from jaxformer.training.compiled import CompiledSteps, compiled_steps_for, shapes_of
from jaxformer.training.config import Config
from jaxformer.training.mesh import checked_mesh
from jaxformer.training.precision import settle
from jaxformer.training.resolve import open_models
from jaxformer.training.retention import Retention
from jaxformer.training.static_config import Hyperparams, separate
from jaxformer.training.step import TrainState, variables
from jaxformer.training.validation import Validation

# Hosts may differ in these. Any other difference would have them run different programs, and hang or mislead.
OWN_FIELDS = ("cache_dir", "imports", "data.dir", "data.tfds_dir", "log.progress", "log.tensorboard")
KEPT_TOKENS = 2**18  # Held-out data up to this size is made into batches once for a run.


def corpus_of(
    config: Config, opened: OpenedModels, tokenizer_model: bytes | None = None, workers: int | None = None
) -> Corpus:
    hosts.assert_same_on_hosts(
        {path: value for path, value in record.to_flat(config).items() if path not in OWN_FIELDS}
    )
    tokenizer_model = tokenizer_model or opened.tokenizer_model(config.tokenizer.kind)
    build = cache(partial(prepare, config, workers, tokenizer_model, opened.label_sets(config.model.head)))
    # A bucket has no lock to keep the other hosts from building the same entries.
    hosts.run_on_main(lambda: storage.in_bucket(config.cache) and bool(build()))
    return build()


@dataclass(frozen=True)
class Inputs:
    """A config with its devices and its data, the same on every host. Cheap once the data is cached."""

    config: Config
    opened: OpenedModels
    mesh: Mesh
    corpus: Corpus
    validation: Validation
    retention: Retention

    @classmethod
    def of(cls, config: Config, opened: OpenedModels | None = None, tokenizer_model: bytes | None = None) -> "Inputs":
        opened = opened or open_models(config)
        runtime.keep_freed_memory()
        if config.log.wandb:
            from_extra("wandb", "wandb")
        mesh = checked_mesh(config)
        _check_hosts(mesh)
        config = settle(config, Precision.of(resolved(config.model, target_of(mesh))))
        corpus = corpus_of(config, opened, tokenizer_model)
        inputs = cls(
            config, opened, mesh, corpus, Validation(config, opened, corpus, mesh), Retention(corpus.task, opened, mesh)
        )
        described = inputs.manifest()
        hosts.assert_same_on_hosts(
            flatten({section: described[section] for section in ("hashes", "pretrained", "code", "libraries")})
        )
        runtime.use_compilation_cache(config.cache)
        return inputs

    def manifest(self) -> dict[str, Any]:
        described = self.retention.described(
            self.validation.described(manifest.describe(self.config, self.opened, self.corpus, self.mesh))
        )
        metric = self.config.eval.metric
        return described | {"ranked_by": [metric, direction(metric, self.config.eval.task)]}


class Setup:
    """Inputs with their traced step."""

    def __init__(self, inputs: Inputs, attention_choices: dict[str, Any] | None = None) -> None:
        """`attention_choices` are a manifest's, which a resumed run repeats."""
        self.config, self.mesh, self.corpus = inputs.config, inputs.mesh, inputs.corpus
        self.opened = opened = inputs.opened
        config, self.validation, self.retention = self.config, inputs.validation, inputs.retention
        self.batches = TrainingBatches(self.corpus.train, self.corpus.weights, config.seed, config.train.batch_size)
        structure, self._numbers = separate(task := self.corpus.task, opened)
        blank = config.objective.name.features(blank_batch(config, self.batches.isolated), task)
        shapes = shapes_of(blank), shapes_of(self._numbers)
        if hosts.count() > 1:
            results.share(self.mesh.devices.flat[0].device_kind)
        self.programs: CompiledSteps = compiled_steps_for(structure, self.mesh, *shapes, _hashable(attention_choices))
        self._places = spanning.own_rows(self.programs.by_rows, config.train.batch_size)
        self.lengths = config.objective.name.lengths(config)
        self._kept: dict[str, list[Features]] = {}
        self.layout = layout = self.programs.layout
        self.flops_per_row = structure.model.family.flops(structure.model, self.lengths) * layout.share_of_flops()
        brought = (*config.adapt.method.brings, *config.objective.name.brings)
        self._of_base = to_read(opened.base, task.model, layout.plain, self.mesh, brought) if opened.base else {}
        self._of_others = {
            name: to_read(opened.frozen[name], model, self.programs.others[name], self.mesh)
            for name, model in structure.others
        }
        if (metric := config.eval.metric) != "eval/loss":
            scored = [name for name in self.metric_names() if name.startswith("eval/")]
            ranking = [name for name in scored if direction(name, config.eval.task) is not None]
            if metric not in ranking:
                raise UserError(
                    f"eval.metric={metric} cannot rank this run's checkpoints. These can: {', '.join(ranking)}."
                )

    @cached_property
    def _frozen(self) -> tuple[dict[str, Frozen], dict[str, dict[str, Frozen]]]:
        """The borrowed weights, and those of the other models."""
        config, borrowed = self.config, {path: self._of_base[path] for path in self.layout.borrowed}

        def read(model: Any, wanted: Arrays, its: ModelConfig) -> dict[str, Frozen]:
            return read_frozen(model.weights, wanted, its.quantization, config.cache) if wanted else {}

        base, models = read(self.opened.base, borrowed, config.model), dict(self.programs.structure.others)
        others = {name: read(other, self._of_others[name], models[name]) for name, other in self.opened.frozen.items()}
        keep(each for frozen in (base, *others.values()) for each in frozen.values())
        return base, others

    @cached_property
    def numbers(self) -> Hyperparams:
        base, others = self._frozen
        frozen = {"base": arrays_of(base), "frozen": {name: arrays_of(each) for name, each in others.items()}}
        return spanning.from_each_host(self._numbers, self.programs.replicated) | frozen

    def initial_state(self) -> TrainState:
        base, own = self.opened.base, {path: x for path, x in self._of_base.items() if path not in self.layout.borrowed}
        return self.programs.initialise(self.numbers, base.read(own) if base and own else {})

    def variables(self, params: Tree) -> Tree:
        """A state's weights with the rest of the model's."""
        return variables(self.programs.structure, params, self.numbers)

    def adaptation(self, folder: Path) -> dict[str, Any] | None:
        """What it takes, beside a checkpoint, to have the whole model again. None if that is nothing."""
        layout, base, frozen = self.layout, self.opened.base, self._frozen[0]
        if not (frozen or layout.added or self.config.model.quantization != "none"):
            return None
        return {
            "base": base.weights.address() if frozen and base and base.weights else None,
            "sha256": hash_of(frozen) if frozen else None,
            "folder": str(storage.absolute(folder)),
            "borrowed": sorted(layout.borrowed),
            "constants": {path: float(x) for path, x in self.config.adapt.method.constants(layout.added).items()},
        }

    def batch(self, first_row: int) -> Features:
        """A step's features. This host reads only the rows that its devices hold."""
        return self.features(self.batches.at(first_row, self._places))

    def features(self, rows: Rows | Batch, batch_size: int | None = None) -> Features:
        features = self.config.objective.name.features(rows, self.corpus.task)
        return spanning.from_own_rows(features, self.programs.by_rows, batch_size or self.config.train.batch_size)

    def evaluate(self, params: Tree, part: str) -> dict[str, float]:
        """The objective's metrics of "eval" or "test"."""
        size = self.config.train.batch_size // self.config.train.microbatches
        is_small = self.corpus.held_out[part].count * self.lengths.tokens <= KEPT_TOKENS
        metrics = held_out_metrics(
            lambda features: self.programs.evaluate(params, self.numbers, features),
            partial(self.features, batch_size=size),
            self.config.objective.name,
            self.corpus.held_out[part],
            size,
            spanning.own_rows(self.programs.by_rows, size),
            self._kept.setdefault(part, []) if is_small else None,
        )
        return {f"{part}/{name}": value for name, value in metrics.items()}

    def metric_names(self) -> list[str]:
        """What the result of a finished run will hold."""
        names = [name for name in self.programs.metric_names if name != "diverged" and self.config.train.steps]
        for part, data in self.corpus.held_out.items():
            own = [*self.programs.scored_names, *derived_names(self.config.objective.name, data)]
            names += [f"{part}/{name}" for name in own]
        return list(dict.fromkeys(names + self.validation.metric_names() + self.retention.metric_names()))


def _hashable(choices: dict[str, Any] | None) -> tuple[tuple[str, Choice], ...]:
    return tuple((kind, Choice(name, blocks and tuple(blocks))) for kind, (name, blocks) in (choices or {}).items())


def _check_hosts(mesh: Mesh) -> None:
    if jax.process_count() != hosts.count():
        raise UserError(
            f"JAX sees the devices of {jax.process_count()} hosts, but {hosts.count()} have joined this command."
            " Set JAXFORMER_HOSTS on each: auto on a TPU pod, slurm under Slurm."
        )
    if hosts.count() > 1 and mesh.size < jax.device_count():
        raise UserError(
            f"The mesh takes {mesh.size} of the {jax.device_count()} devices that the {hosts.count()} hosts have."
            " Use them all: mesh.data=-1 takes those that are left."
        )
