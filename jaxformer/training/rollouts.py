"""The sampling half of online training: a callback that fills a batch with the policy's scored completions."""

import logging
from typing import Any

import numpy as np

from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.data.examples import padded
from jaxformer.inference.generation import generate_from_ids
from jaxformer.models.weights import Tree
from jaxformer.objectives.model import Features
from jaxformer.objectives.online import PART
from jaxformer.rewards.reward import Completion
from jaxformer.training.callbacks import Callback, Step

logger = logging.getLogger(__name__)

TIED_STEPS = "train/tied_steps"  # The latest steps, in a row, in which every group has tied.
WARN_AFTER = 10  # Of those.
MAX_GAP = 0.25  # Nats for each token. Rounding to bfloat16 gives a tenth of this or less.
CHECKED_AT_A_TIME = 1024
EMPTY_LENGTH = 1.1  # Tokens. An empty completion has just its end token.
COLLAPSED_ENTROPY = 0.1  # Nats for each token. Below it, the samples of a prompt are nearly all the same.


class Rollouts(Callback):
    """Samples from the seed and the step alone, and keeps a batch that is used again in the checkpointed state."""

    option_name = "rollouts"
    metrics = {TIED_STEPS: False}

    def init(self, trainer: Any, state: Any) -> dict[str, Tree]:
        objective, kept = trainer.config.objective.name, {"tied_steps": 0}
        for source in trainer.batches.sources:
            for first in range(0, source.count, CHECKED_AT_A_TIME):
                picks = [(source, row) for row in range(first, min(first + CHECKED_AT_A_TIME, source.count))]
                for each in objective.records(source.batch(picks, len(picks), False)):
                    trainer.config.reward.check_record(each)
        if objective.updates_per_rollout == 1:
            return kept
        return kept | {_name_of(trainer): {"batch": trainer.batch(0), "sampled_at": 0}}

    def before_step(self, step: Step) -> None:
        trainer = step.trainer
        updates, kept = trainer.config.objective.name.updates_per_rollout, step.extra.get(_name_of(trainer))
        if np.any(step.batch.get("weights")):  # The user's own loop has brought its completions.
            step.rollouts = step.batch
        elif not np.array_equal(step.batch.get("prompts", ()), trainer.batch(step.number - 1)["prompts"]):
            raise UserError("This batch has prompts of your own, whose records no reward knows. Add its completions.")
        elif kept and kept["sampled_at"] and step.number - kept["sampled_at"] < updates:
            step.rollouts = kept["batch"] | {"fresh": np.zeros_like(kept["batch"]["fresh"])}
        else:
            step.rollouts = sample(trainer, step.state, step.number, step.seed)
            if kept:
                kept.update(batch=step.rollouts, sampled_at=step.number)
        step.batch = {name: np.array(x) for name, x in step.rollouts.items()}  # Later callbacks may edit it.

    def after_step(self, step: Step) -> None:
        config, metrics = step.trainer.config, step.metrics
        was_sampled = np.any(step.rollouts["sampled_log_probs"])
        if was_sampled and (gap := metrics["train/sampling_gap"]) * min(config.decode.temperature, 1) > MAX_GAP:
            raise UserError(
                f"At step {step.number}, training and sampling give the same tokens log-probabilities that differ by"
                f" {gap:.2g} on average, so they are not the same policy. Look for a part of the model that reads"
                " later tokens or the row's length, or set model.dtype=float32."
            )
        tied = step.extra["tied_steps"] = (step.extra["tied_steps"] + 1) * (metrics["train/tied_groups"] == 1)
        step.log(TIED_STEPS, tied)
        if tied == WARN_AFTER:
            logger.warning("For %d steps, %s", tied, why_tied(metrics, config))


def _name_of(trainer: Any) -> str:
    """A branch takes over the kept batch that has this name, so the name covers all that the batch depends on."""
    config = trainer.config
    sections = [record.deciding(section) for section in (config.reward, config.decode, config.prompt)]
    sizes = config.train.batch_size, config.objective.name.group_size, config.data.seq_len
    return f"rollouts_{record.digest([sections, sizes, trainer.manifest.hashes['train_data']])[:8]}"


def why_tied(metrics: Any, config: Any) -> str:
    """The end of a sentence about steps in which every group has tied."""
    cause = _cause_of_ties(metrics, config)
    return f"all completions of each prompt got the same reward, so the reward taught nothing. {cause}"


def _cause_of_ties(metrics: Any, config: Any) -> str:
    reward, truncated, entropy = config.reward, metrics["train/truncated_share"], metrics["train/entropy"]
    name = reward.functions[0].option_name
    weight = (reward.weights or (1,))[0] or 1
    first = metrics[f"train/{PART}{name}"] if reward.parts else metrics["train/reward"] / weight
    if truncated == 1 and not reward.score_truncated:
        return "All were truncated: raise decode.max_new_tokens, or set decode.stop or reward.score_truncated."
    if metrics["train/length"] < EMPTY_LENGTH and truncated < 0.5:
        return (
            "The policy has collapsed to empty completions. If a penalty favours those, weaken it, as with"
            " reward.length.free_tokens. Otherwise lower optim.lr."
        )
    if first >= config.eval.task.passes_at - 1e-6:
        return (
            f"The mean of the reward {name} is {first:.3g}, which passes. The task is solved or too easy, or the reward"
            " is too lenient."
        )
    if entropy < COLLAPSED_ENTROPY:
        return (
            f"The policy has collapsed to one completion for each prompt: its entropy is {entropy:.2g}. Lower optim.lr,"
            " or raise decode.temperature."
        )
    if first == 0:
        return (
            f"The reward {name} was 0 for all. Check that it accepts a right answer and that the tokenizer can spell"
            " one. If so, the task is too hard: give partial credit, or start from a better model."
        )
    return f"The completions differ, but the reward {name} does not tell them apart. Its mean is {first:.3g}."


def sample(trainer: Any, state: Any, number: int, seed: int) -> Features:
    """The batch of step `number`, with completions from the state's weights. Their tokens are never encoded again."""
    config, objective = trainer.config, trainer.config.objective.name
    first_row = trainer.manifest.first_row(number - 1, config.train.batch_size) // objective.updates_per_rollout
    rows = trainer.batches.at(first_row)
    batch = objective.features(rows, trainer.corpus.task)
    outputs = generate_from_ids(
        *(trainer.policy(state), [example["prompt"].tolist() for example in rows.examples], config.decode, seed),
        objective.prompts_at_once or len(rows.examples),
        replies=config.prompt.chat,
        group_size=objective.group_size,
        log_probs=True,
    )
    completions, length = list(map(Completion.of, outputs)), batch["targets"].shape[2]
    records = [each for each in objective.records(rows) for _ in range(objective.group_size)]
    rewards = config.reward.score(records, completions)
    sampled = dict(zip(("targets", "weights"), padded([each.tokens for each in completions], length), strict=True))
    sampled["sampled_log_probs"] = padded([output["log_probs"] for output in outputs], length, np.float32)[0]
    sampled |= {"finished": np.array([each.finished for each in completions]), "rewards": rewards.total}
    sampled |= {PART + name: rewards.each[name] for name in config.reward.parts}
    return batch | {name: x.astype(batch[name].dtype).reshape(batch[name].shape) for name, x in sampled.items()}
