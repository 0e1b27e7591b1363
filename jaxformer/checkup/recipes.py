"""The runs that `bench machine` makes: two shipped recipes on made-up documents, and a small model of real text."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxformer.parallel.target import Target
from jaxformer.training.load import load_config

RECIPES = ("llama_1b", "gpt2_124m")
STEPS_A_LINE, LINES = 2, 5  # Of a recipe's log. The first line is not timed, since the device is still warming up.
DOCUMENTS = 1500
_QUIET = {"log.progress": False, "log.tensorboard": False}
_TINY = {
    "model.num_layers": 2,
    "model.width": 32,
    "model.num_heads": 2,
    "model.num_kv_heads": 2,
    "model.mlp_dim": 64,
    "model.vocab_size": 256,
    "tokenizer.vocab_size": 256,
    "data.seq_len": 32,
    "optim.lr": 0.01,
}


class Machine(NamedTuple):
    device: Target
    devices: int
    scratch: Path
    tiny: bool  # Sizes that a CPU gets through in a minute.

    def recipe(self, name: str) -> dict[str, Any]:
        """What is changed of a shipped config. With fewer than eight devices, micro-batches make up for the rest."""
        fields = _QUIET | {
            "data.train": [str(self.scratch / f"{name}.txt")],
            "data.text_unit": "line",
            "data.holdout": 0.01,
            "tokenizer.kind": "ids",
            "optim.warmup_steps": STEPS_A_LINE * LINES,
            "log.every": STEPS_A_LINE,
            "eval.every": STEPS_A_LINE * (LINES - 1),  # So that the peak of memory includes an evaluation.
            "checkpoint.every": 0,
            "cache_dir": str(self.scratch / "cache"),
        }
        if name == "llama_1b":
            fields["train.microbatches"] = max(8 // self.devices, 1)
        return fields | (_TINY | {"train.batch_size": 8 * self.devices} if self.tiny else {})

    def small(self) -> dict[str, Any]:
        """What is changed of lm_tiny: packed paragraphs on one device, with heads that a GPU's kernels serve."""
        shape = {"model.width": 128, "data.seq_len": 256, "train.steps": 40}
        return _QUIET | {
            **({"train.steps": 10} if self.tiny else shape),
            "data.text_unit": "paragraph",
            "data.holdout_max_bytes": 10_000,
            "optim.lr": 3e-3,
            "optim.schedule": "constant",
            "optim.warmup_steps": 0,
            "eval.every": 0,
            "mesh.data": 1,
            "cache_dir": str(self.scratch / "cache"),
        }


def write_documents(name: str, fields: dict[str, Any]) -> None:
    """One on each line, a quarter of a row long on average. Ids follow Zipf's law, so there is something to learn."""
    config, rng = load_config(name, fields), np.random.default_rng(0)
    lengths = 2 + rng.exponential(config.data.seq_len / 4, DOCUMENTS).astype(int)
    ids = rng.zipf(1.2, lengths.sum()) % config.model.vocab_size
    lines = (" ".join(map(str, document)) for document in np.split(ids, lengths.cumsum()[:-1]))
    Path(fields["data.train"][0]).write_text("\n".join(lines))
