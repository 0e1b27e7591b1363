"""The checks of a run whose model or objective has a part of the user's. A leak would make any loss look very good."""

import weakref
from typing import Any, Protocol

import numpy as np

from jaxformer.core.registry import is_builtin
from jaxformer.data.batches import TrainingBatches
from jaxformer.data.rows import Rows
from jaxformer.inference.checks import verified
from jaxformer.models.weights import Tree
from jaxformer.training.checks.fields import warn_of_unread_fields
from jaxformer.training.checks.model import check_model, check_scan
from jaxformer.training.checks.objective import check_objective, check_sums, model_inputs
from jaxformer.training.checks.probing import Subject, repacked, with_padding
from jaxformer.training.compiled import CompiledSteps
from jaxformer.training.corpus import Corpus
from jaxformer.training.static_config import Hyperparams
from jaxformer.training.step import variables
from jaxformer.training.validation import Validation

# For each structure, the programs of its checks, and under "passed" whether it has passed them.
_kept = weakref.WeakKeyDictionary[CompiledSteps, dict[Any, Any]]()


class Checkable(Protocol):
    """What the checks need of a `Trainer`."""

    batches: TrainingBatches
    corpus: Corpus
    validation: Validation

    @property
    def compiled(self) -> CompiledSteps: ...

    @property
    def hyperparams(self) -> Hyperparams: ...


def check_run(run: Checkable, params: Tree, step: int = 0, *, built_in: bool = False) -> None:
    """Raises UserError if the model or the objective leaks. With `built_in`, jaxformer's own are checked too.

    The first call for a static config compiles and is thorough. Later ones try a few more changes, on the current
    weights. Every host makes the call.
    """
    task, static = run.corpus.task, run.compiled.static
    of_model = built_in or bool(static.model.user_parts)
    of_objective = built_in or not is_builtin(type(task.config.objective.name))
    if not (of_model or of_objective):
        return
    kept, random = _kept.setdefault(run.compiled, {}), np.random.default_rng([task.config.seed, step])
    size = task.config.train.batch_size
    rows = run.batches.at(step * size, range(max(size // task.config.train.microbatches, min(size, 2))))
    subject = Subject(run.compiled, kept, params, run.hyperparams, task, random, thorough="passed" not in kept)
    samples = [repacked(rows, random), rows] if isinstance(rows, Rows) else [rows]
    for sample in samples if of_model else ():
        for batch in model_inputs(subject, sample):
            check_model(subject, batch if isinstance(rows, Rows) else with_padding(batch, random))
            if subject.thorough and sample is rows:
                warn_of_unread_fields(static.model, batch)
                if static.model.scan_layers:
                    check_scan(subject, batch)
    for sample in samples if of_objective else ():
        check_objective(subject, sample)
    if of_objective and subject.thorough:
        check_sums(subject, rows)
    # The other shortcuts are verified when they are first needed.
    if subject.thorough and static.model.is_autoregressive:
        model = run.validation.model(variables(static, params, run.hyperparams))
        verified(model, "kv_cache", model.usual_tokens)
    kept["passed"] = True
