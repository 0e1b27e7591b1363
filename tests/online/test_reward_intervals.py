"""A reward's interval follows from what the reward can be. The references are SciPy's exact binomial ones."""

import json
import math

import numpy as np
import pytest
from scipy import stats

import jaxformer
from jaxformer import UserError, storage
from jaxformer.data.messages import WHOLE
from jaxformer.evaluation.intervals import difference
from jaxformer.evaluation.reward_ranges import reward_ranges
from jaxformer.evaluation.summary import Sample
from jaxformer.evaluation.tasks.rewards import RewardTask
from jaxformer.rewards import Completion, Reward
from jaxformer.rewards.config import RewardConfig
from jaxformer.rewards.form import Length

COUNT, MAX_TOKENS = 200, 4
RECORD = {"prompt": "Why?", "messages": [], "answers": [], "variables": {}, WHOLE: {}}


def spelt(declared=None):
    """A user's reward, which gives the number that the completion spells."""

    @jaxformer.register("reward", "spelt")
    class Spelt(Reward):
        bounds = declared

        def __call__(self, record, completion):
            return float(completion)

    return Spelt()


def scored(config, values, longer=0):
    """The first `longer` completions have four tokens, and the others three. The rows have been through JSON."""
    completions = [
        Completion.of({"text": str(value), "tokens": [0] * (3 + (place < longer)), "stop_reason": "eos"})
        for place, value in enumerate(values)
    ]
    rewards = config.score([RECORD] * len(values), completions)
    ranges = {name: each.stored() for name, each in reward_ranges(config, rewards, MAX_TOKENS).items()}
    columns = {"reward": rewards.total} | {f"reward_{name}": rewards.each[name] for name in config.parts}
    rows = [
        {"record": at, "ranges": ranges} | {name: x[at] for name, x in columns.items()} for at in range(len(values))
    ]
    return Sample.of(RewardTask(), json.loads(storage.to_json(rows)))


def intervals(*arguments, **options):
    return scored(*arguments, **options).summary(100)["ci95"]


def exact(passed):
    return np.array(stats.binomtest(passed, COUNT).proportion_ci())


def test_a_penalty_that_was_never_given_cannot_be_positive():
    found = intervals(RewardConfig((spelt(), Length(3))), [1] * COUNT)
    assert found["reward_length"] == pytest.approx(-0.01 * exact(0)[::-1])
    assert found["reward_spelt"] == pytest.approx(exact(COUNT))


@pytest.mark.parametrize("longer", [0, 1])
def test_one_small_penalty_hardly_moves_the_interval_of_a_sum(longer):
    config = RewardConfig((spelt(), Length(3)), (1, 0.5))
    assert intervals(config, [0] * 2 + [1] * 198, longer)["reward"] == pytest.approx(exact(198), abs=2e-4)


@pytest.mark.parametrize(("weight", "declared", "top"), [(3, None, 1), (0.1, None, 1), (1, (0, 5), 5)])
def test_a_reward_that_always_passes_gets_the_exact_interval_on_its_own_scale(weight, declared, top):
    found = intervals(RewardConfig((spelt(declared),), (weight,)), [top] * COUNT)
    assert found["reward"] == pytest.approx(weight * top * exact(COUNT))


def test_the_bounds_allow_for_truncation():
    config = RewardConfig((spelt((1, 5)),))
    assert config.bounds_of(config.functions[0], MAX_TOKENS) == (0, 5)


@pytest.mark.parametrize("declared", [None, (-math.inf, math.inf)])
def test_a_rare_failure_of_an_unbounded_reward_counts_in_full(declared):
    config = RewardConfig((spelt(declared),))
    assert intervals(config, [-1] + [1] * 199)["reward"][0] == pytest.approx(2 * exact(199)[0] - 1)
    first, second = (scored(config, [-1] * failed + [1] * (COUNT - failed)) for failed in (6, 1))
    found = difference("reward", (first.statistic, first.units), (second.statistic, second.units), 100)
    assert found.p == pytest.approx(stats.binomtest(5, 5).pvalue)


def test_predictions_that_were_saved_without_ranges_still_get_intervals():
    rows = [{"record": at, "reward": float(at > 1), "length": 3 + at % 2} for at in range(COUNT)]
    found = Sample.of(RewardTask(), rows).summary(100)["ci95"]
    assert found["reward"] == pytest.approx(exact(198))
    assert found["length"][0] < 3.5 < found["length"][1]


def test_wrong_bounds_are_refused():
    with pytest.raises(UserError, match=r"gave 2.0 .* outside its bounds = \(0, 1\)"):
        scored(RewardConfig((spelt((0, 1)),)), [2])
    with pytest.raises(UserError, match="the least and the most"):
        RewardConfig((spelt((1, 0)),)).check()
