"""An override that changes nothing is named, with what it lacks."""

import pytest

from jaxformer import UserError, load_config
from jaxformer.core.load import warn_of_unused
from jaxformer.training.resolve import resolve

BASE = {"data.train": ["notes.txt"]}


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("a few words")


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ({"model.router": "sigmoid"}, "the model is dense"),
        ({"model.expert_balancing": "bias"}, "the model is dense"),
        ({"model.shared_experts": 1}, "the model is dense"),
        ({"model.expert_bias_rate": 0.1, "model.num_experts": 4}, "model.expert_balancing is loss"),
        ({"objective.causal_lm.mtp_weight": 0.5}, "objective.causal_lm.mtp_depth is 0"),
        ({"objective.fim.mtp_weight": 0.5}, "the config does not choose fim"),
        ({"model.mamba2.conv_size": 2}, "the config does not choose mamba2"),
    ],
)
def test_the_warning_says_what_is_lacking(overrides, reason, caplog):
    resolve(BASE, overrides)
    assert f"{next(iter(overrides))} has no effect: {reason}." in caplog.text


def test_experts_in_one_layer_of_one_arm_are_enough(caplog):
    router = {"model.router": "sigmoid", "model.num_experts": 1}
    arms = [resolve(BASE | router | arm, None)[0] for arm in ({}, {"model.layer_overrides": {"1": {"num_experts": 4}}})]
    warn_of_unused(router, arms)
    assert "no effect" not in caplog.text


def test_an_argument_that_a_config_lacks_points_to_fields():
    with pytest.raises(UserError, match=r"no argument steps.*train\.steps=100"):
        load_config("modern:steps=3")
