"""The task `reward`: the model completes each prompt, and the functions under `reward` score that."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.core.registry import register
from jaxformer.core.settings import setting
from jaxformer.data.records import Role
from jaxformer.evaluation.kinds import POSITIVE, SHARE, Described, Ratio
from jaxformer.evaluation.metrics import Row, Statistic, column, means
from jaxformer.evaluation.records import Item
from jaxformer.evaluation.reward_ranges import Range, reward_ranges
from jaxformer.evaluation.settings import EvalSettings
from jaxformer.evaluation.task import EvalJob, EvalTask
from jaxformer.inference.config import DecodeConfig
from jaxformer.inference.generation import generate_from_ids, with_defaults
from jaxformer.inference.model import LoadedModel
from jaxformer.objectives.online import PART, USUAL_NEW_TOKENS
from jaxformer.objectives.prompts import OF_PROMPTS, check_template, prompt_ids
from jaxformer.rewards.config import RewardConfig
from jaxformer.rewards.reward import Completion

MAX_SAMPLES = 1024
KS = sorted({*(2**power for power in range(11)), 5, 10, 100})


@dataclass(frozen=True)
class RewardSettings(EvalSettings):
    """What `eval` can be told under this task."""

    reward: RewardConfig = field(default_factory=RewardConfig)


def pass_at(k: int, samples: int, passed: int) -> float:
    """The chance that any of k of the samples passes, if they are drawn without replacement. It is unbiased."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


@register("task", "reward")
@dataclass(frozen=True)
class RewardTask(EvalTask):
    """The mean reward of the model's completions, and pass@k. No generated code is executed."""

    metrics = {"reward": True} | {f"pass@{k}": True for k in KS} | {"length": None, "truncated_share": False}
    per_token = ("length",)
    reads = ("prompt.", "decode.", "reward.")
    settings_class = RewardSettings
    methods = ("samples", "greedy")
    samples: int = setting(1, "Completions per prompt. No k in pass@k is larger.", minimum=1, maximum=MAX_SAMPLES)
    greedy: bool = setting(False, "Decode greedily, ignoring decode.temperature.")
    passes_at: float = setting(1.0, "A completion passes if the first of reward.functions gives it at least this.")

    def roles(self, config: EvalSettings) -> tuple[Role, ...]:
        return OF_PROMPTS

    def check_model(self, model: LoadedModel, config: Any) -> None:
        super().check_model(model, config)
        if not config.reward.functions:
            raise UserError("Nothing scores the completions. Name what does, as in --config.reward.functions=exact.")
        if model.config.family.has_source or model.usage.ends_source:
            raise UserError(f"The task reward is for a model that goes on with its prompt, and {model.name} does not.")
        if config.prompt.shots:
            raise UserError("The task reward takes no prompt.shots. Write solved examples into prompt.instruction.")
        check_template(config)
        config.prompt.require_chat(config.prompt.chat)
        self._check_sampling(config.decode, model.usage.sampler)

    def _check_sampling(self, decode: DecodeConfig, models_sampler: str | None) -> None:
        named = decode.sampler.option_name != "auto"
        sampler = f"decode.sampler={decode.sampler.option_name}"
        if self.greedy and named and decode.sampler.stochastic:
            raise UserError(f"eval.reward.greedy contradicts {sampler}. Leave one out.")
        if self.samples > 1 and (self.greedy or not decode.resolved(models_sampler).sampler.stochastic):
            causes = {"eval.reward.greedy": self.greedy, sampler: named, "decode.beams": decode.beams > 1}
            cause = " and ".join(name for name, applies in causes.items() if applies)
            remedy = f"leave out {cause}" if cause else "set decode.temperature above 0"
            raise UserError(
                f"Without sampling, all {self.samples} of eval.reward.samples would be the same. Set"
                f" eval.reward.samples=1, or {remedy}."
            )

    def metrics_under(self, model: LoadedModel, config: Any) -> list[str]:
        passes = [f"pass@{k}" for k in KS if k <= self.samples]
        return ["reward", *passes, "length", "truncated_share", *(PART + name for name in config.reward.parts)]

    def other_models(self, config: Any) -> tuple[str, ...]:
        return tuple(name for function in config.reward.functions for name in function.models())

    def other_inputs(self, config: Any) -> Any:
        return [function.inputs() for function in config.reward.functions]

    def meanings(self, config: Any) -> dict[str, Any]:
        def of(function: Any) -> list[Any]:
            return [function.option_name, record.deciding(function), function.inputs(), config.reward.score_truncated]

        each = {PART + function.option_name: of(function) for function in config.reward.functions}
        passes = {f"pass@{k}": next(iter(each.values())) for k in KS if k <= self.samples}
        return {"reward": [list(each.values()), list(config.reward.weights or [1.0] * len(each))]} | each | passes

    def predict(self, job: EvalJob) -> list[Row]:
        config: Any = job.config
        model, decode = job.model, with_defaults(config.decode, USUAL_NEW_TOKENS)
        if self.greedy:
            decode = dataclasses.replace(decode, temperature=None, top_k=None, top_p=None)
        room = config.eval.max_tokens or model.context - min(decode.max_new_tokens or 0, model.context // 2)
        prompts = [self._prompt(job, item, room) for item in job.items]
        outputs = generate_from_ids(
            *(model, prompts, decode, config.seed, max(job.batch_size // self.samples, 1)),
            replies=config.prompt.chat,
            group_size=self.samples,
        )
        completions = list(map(Completion.of, outputs))
        rewards = config.reward.score([item.fields for item in job.items for _ in range(self.samples)], completions)
        is_finished = np.array([config.reward.score_truncated or each.finished for each in completions])
        passes = ((next(iter(rewards.each.values())) >= self.passes_at) & is_finished).reshape(-1, self.samples)
        max_tokens = decode.max_new_tokens or USUAL_NEW_TOKENS
        ranges = reward_ranges(config.reward, rewards, max_tokens)
        ranges["length"] = Range.of(np.array([len(each.tokens) for each in completions]), (1, max_tokens))
        stored = {name: each.stored() for name, each in ranges.items()}
        rows = []
        for place, completion in enumerate(completions):
            index = place // self.samples
            row = {"record": index, "prompt": job.items[index].fields["prompt"], "prediction": str(completion)}
            row |= {"target": job.items[index].fields["answers"], "reward": float(rewards.total[place])}
            row |= {PART + name: float(rewards.each[name][place]) for name in config.reward.parts}
            row |= {"length": len(completion.tokens), "truncated_share": int(not completion.finished)}
            passed = int(passes[index].sum())
            row |= {f"pass@{k}": pass_at(k, self.samples, passed) for k in KS if k <= self.samples}
            rows.append(row | {"ranges": stored})
        return rows

    def _prompt(self, job: EvalJob, item: Item, room: int) -> list[int]:
        """One that is too long loses its beginning, as a conversation does in `generate`."""
        config: Any = job.config
        config.reward.check_record(item.fields)
        try:
            ids = prompt_ids(job.model.text, item.fields, config.prompt)
        except UserError as error:
            raise item.wrong(str(error)) from None
        if len(ids) > room:
            job.cut.add(item.place)
        return ids[-room:]

    def statistic(self, rows: Sequence[Row]) -> Statistic:
        def kind(name: str) -> Ratio:
            values = column(rows, name)
            if stored := rows[0].get("ranges", {}).get(name):
                bounds, span = Range.from_stored(stored)
            else:  # A share, or predictions that were saved without their ranges.
                declared = POSITIVE if name == "length" else None if name.startswith("reward") else SHARE
                bounds, span = Range.of(values, declared)
            return Ratio(values, np.ones(len(rows)), bounds, span=span)

        names = [name for name in rows[0] if name in self.metrics or name.startswith(PART)]
        return Described(means(rows, names), {name: kind(name) for name in names})
