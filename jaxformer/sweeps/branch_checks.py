"""Refusing an arm that cannot go on from the trunk that `branch_at` gives it."""

from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.core.settings import all_fields
from jaxformer.evaluation.sets import SETS
from jaxformer.models.weights import by_path
from jaxformer.training import branch
from jaxformer.training.config import Config
from jaxformer.training.trainer import Trainer


def check_branch(trunk: Trainer, arm: Trainer) -> None:
    known, changed = dict(all_fields(Config)), record.changes(record.to_flat(trunk.config), arm.config)
    before, after = trunk.manifest, arm.manifest

    def refuse(prefixes: tuple[str, ...], cause: str, remedy: str = "Set it in the config, for all arms.") -> None:
        fields = [path for path in changed if path.startswith(prefixes) and not (path in known and known[path].traced)]
        raise UserError(f"{', '.join(fields or changed)} cannot change at branch_at: {cause}. {remedy}")

    if before.pretrained.get("base") != after.pretrained.get("base"):
        refuse(("model.pretrained",), "a branch has the trunk's weights")
    if before.hashes["tokenizer"] != after.hashes["tokenizer"]:
        refuse(("tokenizer.", "data.", "objective."), "the trunk's embeddings would stand for other tokens")
    if branch.held_out_leak(before.hashes, after.hashes, arm.config):
        refuse(("data.",), "the trunk trains on data that this arm would hold out")
    if trunk.config.eval.selects or arm.config.eval.selects:
        scales = [
            (x.task, [item for item in x.hashes.items() if item[0].startswith(("eval", "ranking"))])
            for x in (before, after)
        ]
        measuring = (path for path in changed if path.startswith(("eval.", "objective.name")))
        scores_others = trunk.config.optim.averages != arm.config.optim.averages
        if scores_others or scales[0] != scales[1] or any(not path.startswith(SETS) for path in measuring):
            refuse(
                ("eval.", "data.", "objective."),
                "eval.choose=best and eval.patience compare a branch's evaluations with its trunk's",
                "Keep the evaluation as it is, and name its text in data.eval.",
            )
    states = [branch.without_average(each.compiled.abstract_state.durable()) for each in (trunk, arm)]
    shapes = [{path: f"{x.dtype}{list(x.shape)}" for path, x in by_path(state).items()} for state in states]
    for path in sorted(shapes[0].keys() | shapes[1].keys(), key=lambda path: (not path.startswith("params"), path)):
        there, here = (each.get(path, "absent") for each in shapes)
        if there != here:
            refuse(("model.", "optim.", "adapt.", "objective."), f"{path} is {there} in the trunk and {here} here")
