import dataclasses

import pytest
from support import typed

from jaxformer import load_config
from jaxformer.sweeps.experiment import load_experiment


@pytest.mark.parametrize("arguments", ["size=cpu", "size=accelerator,data=corpus"])
def test_taking_every_part_out_of_modern_leaves_lm_study(arguments):
    experiment = load_experiment(f"modern:{arguments}")
    arm = next(arm for arm in experiment.arms if "lm_study" in arm.values())
    stripped = typed(load_config(experiment.config, {path: x for path, x in arm.items() if "." in path}))
    plain = typed(load_config(f"lm_study:{arguments}"))
    assert stripped == dataclasses.replace(plain, optim=dataclasses.replace(plain.optim, lr=stripped.optim.lr))
