"""Saves some of an online run's completions as text, so that what the reward favours can be read."""

from typing import Any

from jaxformer import storage
from jaxformer.objectives.model import Features
from jaxformer.objectives.online import PART
from jaxformer.parallel import hosts
from jaxformer.tokenization.tokenizer import Tokenizer
from jaxformer.training.callbacks import Callback, Step
from jaxformer.training.run import Run

SAVED_GROUPS = 8


class SavingSamples(Callback):
    """At the first step and at each that evaluates. A step has its own file, so one that is repeated repeats it."""

    def __init__(self, run: Run) -> None:
        self._folder = run.folder.samples

    def waits_at(self, number: int) -> bool:
        return False

    def after_step(self, step: Step) -> None:
        if step.rollouts and hosts.is_first() and (step.number == 1 or "eval/loss" in step.metrics or step.divergence):
            rows = samples_in(step.rollouts, step.trainer.corpus.tokenizer)
            lines = "".join(storage.to_json({"step": step.number} | row, None) for row in rows)
            storage.make_folder(self._folder, "Choose another --workdir.")
            storage.write_atomically(self._folder / f"{step.number}.jsonl", lines.encode())


def samples_in(batch: Features, tokenizer: Tokenizer) -> list[dict[str, Any]]:
    """With their special tokens, as the model read and wrote them."""
    return [
        {
            "group": row,
            "prompt": tokenizer.show(batch["prompts"][row][batch["prompt_mask"][row]]),
            "completion": tokenizer.show_after(batch["targets"][row, place][batch["weights"][row, place] != 0]),
            "finished": bool(batch["finished"][row, place]),
            "reward": float(batch["rewards"][row, place]),
        }
        | {name: float(x[row, place]) for name, x in batch.items() if name.startswith(PART)}
        for row in range(min(len(batch["rewards"]), SAVED_GROUPS))
        for place in range(batch["rewards"].shape[1])
    ]
