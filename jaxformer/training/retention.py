"""retain.data: what the base could do with it, what the trained model still can, and the difference."""

import dataclasses
from collections import OrderedDict
from pathlib import Path

from jax.sharding import Mesh

from jaxformer.checkpoints.manifest import Manifest
from jaxformer.checkpoints.stored import Arrays
from jaxformer.core import record, registry
from jaxformer.core.errors import UserError
from jaxformer.evaluation.config import EvalConfig
from jaxformer.evaluation.folder import EvalFolder, identity
from jaxformer.evaluation.scoring import Evaluation, Scored
from jaxformer.evaluation.task import NumbersForNames
from jaxformer.inference.config import DecodeConfig, PromptConfig
from jaxformer.inference.loading import base_model
from jaxformer.inference.model import LoadedModel
from jaxformer.models.heads import is_head
from jaxformer.models.params import param_infos
from jaxformer.models.weights import Tree, by_path, nested
from jaxformer.objectives.task import Task
from jaxformer.parallel import hosts
from jaxformer.parallel.config import Precision
from jaxformer.pretrained.frozen import arrays_of, read_frozen
from jaxformer.pretrained.opening import OpenedModels
from jaxformer.pretrained.weight_matching import to_read
from jaxformer.rewards.config import RewardConfig
from jaxformer.training.validation import REHEARSED, sharing_compiled

USUAL_TASKS = {
    "vocabulary": "perplexity",
    "sequence": "classify",
    "token": "tag",
    "span": "span_qa",
    "embedding": "similarity",
}
REMEMBERED = 4

_before: OrderedDict[str, Scored] = OrderedDict()  # A sweep's trials share their base's result.


class Retention:
    """Measures forgetting: scores retain.data before and after training. Does nothing if that is not set."""

    def __init__(self, task: Task, opened: OpenedModels, mesh: Mesh) -> None:
        self.config, self._model, self._mesh = task.config, task.model, mesh
        self._opened = opened
        self.evaluation: Evaluation | None = None
        config, settings = self.config, self.config.retain
        if not settings.data:
            return
        if not (opened.base and opened.base.weights):
            raise UserError("retain.data measures what a pretrained model forgets, and this run starts from none.")
        name = settings.task or USUAL_TASKS[opened.base.head]
        scored = registry.lookup("task", name, "retain.task")()
        if not scored.metrics or next(iter(scored.metrics.values())) is None:
            raise UserError(f"retain.task={name} has no metric that can get worse. Choose another.")
        self._unloaded = base_model(opened.base, config.model, mesh)
        if settings.by_place:
            usage = self._unloaded.usage._replace(numbered_labels=True)
            self._unloaded = dataclasses.replace(self._unloaded, usage=usage)
        # A prompt or model.max_positions changes a row's length, and that alone would pass for forgetting.
        lengths = {
            model.usual_tokens for model in (self._unloaded, dataclasses.replace(self._unloaded, config=task.model))
        }
        most = settings.max_tokens or (min(lengths) if len(lengths) > 1 else None)
        eval_config = EvalConfig(task=scored, limit=settings.limit, max_tokens=most, batch_size=config.eval.batch_size)
        data = config.data.for_other_files()
        usual = dataclasses.replace(config, data=data, eval=eval_config, prompt=PromptConfig(), decode=DecodeConfig())
        as_base = dataclasses.replace(config.model, multi_label=self._unloaded.config.multi_label)
        usual = dataclasses.replace(usual, model=as_base, reward=RewardConfig())
        try:
            scored.check_model(self._unloaded, usual)
            self.evaluation = Evaluation.of(usual, settings.data)
        except UserError as error:
            raise UserError(f"retain.data, for retain.task={name}: {error}") from None

    def metric_names(self) -> list[str]:
        names = self.evaluation.task.metrics_of(self._unloaded) if self.evaluation else ()
        scores = [f"retain/{name}{end}" for name in names for end in ("", "_before")]
        return ["retain/forgetting", *scores] if scores else []

    def described(self, manifest: Manifest) -> Manifest:
        if not self.evaluation:
            return manifest
        read = record.digest([self.evaluation.records.sha256, self.evaluation.settings()])
        return dataclasses.replace(manifest, hashes=manifest.hashes | {"retain_data": read})

    def sanity_check(self, variables: Tree) -> None:
        if self.evaluation:
            try:
                self._scored_before(self.evaluation)
            except NumbersForNames:
                raise UserError(
                    "retain.data has numbers for labels, and the base has names. If they count from 0 through"
                    f" {', '.join(self._unloaded.labels[:40])}, set retain.by_place=True. Or else write names."
                ) from None
            self.evaluation.limited(REHEARSED).score(self._after(variables), intervals=False)

    def metrics(self, variables: Tree, folder: Path, step: int) -> dict[str, float]:
        """Both sets of predictions are saved, so that `report` can pair them."""
        if not (evaluation := self.evaluation):
            return {}
        before, after = self._scored_before(evaluation), evaluation.score(self._after(variables))
        after.result["model"] = f"{folder}@{step}"
        for name, scored, of in (
            ("retain_before", before, self._opened.identities(self.config.cache)),
            ("retain", after, {"step": str(step)}),
        ):
            hosts.run_on_main(
                EvalFolder(folder / "evaluations" / name).write, evaluation, scored, identity(evaluation, of)
            )
        old, new = before.result["metrics"], after.result["metrics"]
        first, higher_is_better = next(each for each in evaluation.task.metrics.items() if each[0] in old)
        metrics = {"forgetting": (old[first] - new[first]) * (1 if higher_is_better else -1)}
        metrics |= new | {f"{name}_before": value for name, value in old.items()}
        return {f"retain/{name}": value for name, value in metrics.items()}

    def _scored_before(self, evaluation: Evaluation) -> Scored:
        """A quantised run is compared with its quantised base, so the difference is what training did."""
        model = self.config.model
        facts = identity(evaluation, self._opened.identities(self.config.cache)["base"])
        key = record.digest([facts, Precision.of(model), model.quantization])
        if key not in _before:
            assert self._opened.base
            base = base_model(self._opened.base, model, self._mesh, self.config.cache, model.quantization)
            name = base.name if model.quantization == "none" else f"{base.name} in {model.quantization}"
            base = dataclasses.replace(base, name=name, usage=self._unloaded.usage)
            _before[key] = evaluation.score(sharing_compiled(base, self.config))
            while len(_before) > REMEMBERED:
                _before.popitem(last=False)
        return _before[key]

    def _after(self, variables: Tree) -> LoadedModel:
        """The trained body under the base's own head. A language model that stays one keeps its trained readout."""
        base, base_config, model, values = self._opened.base, self._unloaded.config, self._model, by_path(variables)
        assert base and base.weights
        if {base_config.head, model.head} != {"vocabulary"}:
            model = dataclasses.replace(model, head=base_config.head, labels=base_config.labels)
            values = {path: x for path, x in values.items() if not is_head(path)}
            stacks = {path.partition("/")[0] for path in values}
            shapes: Arrays = to_read(base, base_config, param_infos(base_config), self._mesh)
            lacking = {path: like for path, like in shapes.items() if path.partition("/")[0] not in stacks}
            values |= arrays_of(read_frozen(base.weights, lacking, model.quantization, self.config.cache))
        after = dataclasses.replace(self._unloaded, config=model, params=nested(values), name="this model", _derived={})
        return sharing_compiled(after, self.config)
