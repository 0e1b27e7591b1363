"""Refusing a sweep over a field that changes nothing in any arm."""

import re
from collections import defaultdict

from jaxformer.core.errors import UserError
from jaxformer.core.settings import all_fields
from jaxformer.sweeps.plan import Plan
from jaxformer.sweeps.twins import Classes
from jaxformer.sweeps.unused import fields_of_trial, why_unused
from jaxformer.training.config import Config

# For the message only. By a pattern of the field's path, what it usually lacks.
_NEEDS = {
    r"expert|capacity_factor|_gates|balance_loss|router": "It counts only with model.num_experts above 1.",
    r"window|global_tokens|full_attention_every": "A window hides keys only if it is shorter than the row.",
    r"final_lr_fraction": "It counts only if optim.schedule falls before the last step.",
    r"holdout|split_seed|stratify": "With data.eval nothing is held out, and without it only whole documents are.",
}


def refuse_idle_fields(plan: Plan, classes: Classes) -> None:
    """A field is idle if each arm that sets it is the same run as an arm with another value."""
    known, firsts = dict(all_fields(Config)), plan.firsts
    of_kinds = {kind: fields_of_trial(trial) for kind, trial in {trial.kind: trial for trial in firsts}.items()}
    for path in dict.fromkeys(path for arm in plan.arms for path in arm if path not in plan.matched["fields"]):
        setting = [number for number, arm in enumerate(plan.arms) if path in arm]
        values = [
            repr(arm.get(path, of_kinds[first.kind].get(path))) for arm, first in zip(plan.arms, firsts, strict=True)
        ]
        if not any(path in of_kinds[firsts[number].kind] for number in setting):
            if path not in plan.experiment.stages and len({values[number] for number in setting}) > 1:
                raise UserError(why_unused(path))
            continue
        # Such a field acts through the program or not at all, so arms that also differ in their rates give it away.
        is_static = path in known and not known[path].traced and not path.startswith(("optim.", "train."))
        same = classes.programs if is_static else classes.runs
        twins: dict[int, dict[str, int]] = defaultdict(dict)
        for number, value in enumerate(values):
            twins[same[number]].setdefault(value, number)
        if all(len(twins[same[number]]) > 1 for number in setting):
            first, second, *_ = twins[same[setting[0]]]
            why = next(
                (need for pattern, need in _NEEDS.items() if re.search(pattern, path)),
                "This config does not depend on it.",
            )
            if plan.experiment.branch_at:
                why += " Before branch_at all arms have the config's value."
            why = why if firsts[setting[0]].config.train.steps else "With train.steps=0 nothing is trained."
            raise UserError(
                f"{path} changes nothing in this sweep: {first} and {second} are the same run, with the same first"
                f" weights, steps and data. {why} Make it count, or take it out of the sweep."
            )
