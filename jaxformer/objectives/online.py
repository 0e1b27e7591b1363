"""Objectives that learn from the model's own completions. The data has prompts, and the trainer samples the rest."""

import json
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from jaxformer.core import record as fields
from jaxformer.core.errors import UserError
from jaxformer.data.examples import Batch, Example
from jaxformer.data.records import Record
from jaxformer.layers.scores import Term
from jaxformer.models.family import Lengths
from jaxformer.objectives.kinds import RecordObjective, require_family
from jaxformer.objectives.model import Features
from jaxformer.objectives.prompts import OF_PROMPTS, prompt_ids
from jaxformer.objectives.task import RunSections, Task

USUAL_NEW_TOKENS = 64
PART = "reward_"  # Before the name of each of several reward functions, in features and in metrics.
# Under any other field of `decode`, tokens would not be drawn from the distribution that is trained.
_OF_ROLLOUTS = ("decode.max_new_tokens", "decode.temperature", "decode.stop")


class OnlineObjective(RecordObjective):
    """Its features are a prompt in each row, and placeholders for that prompt's group of completions."""

    keys = ("opening",)
    roles = OF_PROMPTS
    drops = False  # The policy that is trained must be the one that sampled.
    per_token = False
    chats = None
    group_size: int
    updates_per_rollout: int
    prompts_at_once: int | None

    def changes(self, config: Any) -> dict[str, Any]:
        """Defaults that differ under this objective."""
        changes: dict[str, Any] = {"decode.max_new_tokens": _new_tokens(config)}
        if config.decode.temperature is None:
            changes["decode.temperature"] = 1.0
        if not config.eval.task.metrics:
            changes["eval.task"] = "reward"
        if config.train.max_loss == type(config.train).max_loss:  # A reward may have any scale.
            changes["train.max_loss"] = None
        return changes

    def check_config(self, config: Any) -> None:
        name, family = f"objective.name={self.option_name}", config.model.family
        is_decoder = family.causal and not (family.has_source or family.has_prefix)
        require_family(config, is_decoder, "a lone decoder", "model.family=decoder")
        if config.eval.task.option_name != "reward":
            raise UserError(f"{name} is scored by eval.task=reward. Give any other task to a set in eval.sets.")
        if unusable := [path for path in fields.changed_fields(config, ("decode.",)) if path not in _OF_ROLLOUTS]:
            raise UserError(
                f"{name} must sample from the distribution that it trains, which {unusable[0]} would change. Of the"
                f" fields under decode it takes {', '.join(_OF_ROLLOUTS)}."
            )
        if not config.decode.temperature:
            raise UserError(f"{name} learns from differences between samples, so decode.temperature must be above 0.")
        if any(layer.capacity_factor for layer in config.model.layers):
            raise UserError(
                f"Under model.capacity_factor training drops tokens and sampling does not, so {name} would train"
                " another policy than it samples. Set it to None."
            )

    def lengths(self, config: RunSections) -> Lengths:
        return Lengths(config.data.seq_len + _new_tokens(config), predicted=_new_tokens(config), passes=self.group_size)

    def comparability_key(self, config: Any) -> dict[str, Any]:
        return fields.to_flat(config.reward, "reward.")

    def dropped_if(self, config: RunSections) -> str:
        return f"has a prompt of more than data.seq_len={config.data.seq_len} tokens"

    def examples(self, record: Record, task: Task) -> Iterable[Example]:
        ids = prompt_ids(task.tokenizer, record, task.config.prompt)
        if len(ids) > task.seq_len:
            return [Example({}, len(ids), len(ids))]
        return [Example({"prompt": ids, "record": list(json.dumps(record).encode())}, len(ids))]

    def records(self, batch: Batch) -> list[Record]:
        """What the rewards read, for each row."""
        return [json.loads(example["record"].astype(np.uint8).tobytes()) for example in batch.examples]

    def features(self, batch: Batch, task: Task) -> Features:
        config, (prompts, prompt_mask) = task.config, batch.padded("prompt", task.seq_len)
        by_token = len(prompts), self.group_size, _new_tokens(config)
        return (
            {
                "prompts": prompts,
                "prompt_mask": prompt_mask,
                "temperature": np.full(len(prompts), config.decode.temperature or 1, np.float32),
                "targets": np.zeros(by_token, np.int32),  # The completions.
                "weights": np.zeros(by_token, np.float32),  # 1 for each of their tokens.
                "sampled_log_probs": np.zeros(by_token, np.float32),
                "fresh": np.ones(len(prompts), bool),  # No update has come between sampling and this step.
                "finished": np.ones(by_token[:2], bool),
                "rewards": np.zeros(by_token[:2], np.float32),
            }
            | {PART + name: np.zeros(by_token[:2], np.float32) for name in config.reward.parts}
        )

    def rollout_metrics(self, features: Features, log_probs: Array, entropy: Array) -> dict[str, Term]:
        """What any such objective logs of its batch."""
        weights = features["weights"]
        is_real, fresh = weights.any(2), weights * features["fresh"][:, None, None]
        each = {"reward": features["rewards"]} | {name: x for name, x in features.items() if name.startswith(PART)}
        each |= {"length": weights.sum(2), "truncated_share": ~features["finished"]}
        gap = jnp.where(fresh != 0, abs(jax.lax.stop_gradient(log_probs) - features["sampled_log_probs"]), 0)
        return {name: Term((is_real * x).sum(dtype=float), is_real.sum(dtype=float)) for name, x in each.items()} | {
            "entropy": Term((weights * entropy).sum(), weights.sum()),
            "sampling_gap": Term(gap.sum(), fresh.sum()),
        }

    def describe(self, row: Features, task: Task) -> dict[str, str]:
        return {"prompt": task.tokenizer.show(row["prompts"][row["prompt_mask"]])}


def is_online(config: Any) -> bool:
    """Whether these settings train on their own samples. Those of `eval` have no objective."""
    return hasattr(config, "objective") and isinstance(config.objective.name, OnlineObjective)


def _new_tokens(config: Any) -> int:
    return config.decode.max_new_tokens or USUAL_NEW_TOKENS
