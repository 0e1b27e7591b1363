"""jaxformer's real loop, data pipeline and logging included. It times a round for each line of stdin."""

import json
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax
import numpy as np
from shapes import SHAPES, Shape

import jaxformer
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.metrics import read_metrics
from jaxformer.parallel import runtime


def overrides(shape: Shape, folder: Path) -> dict[str, Any]:
    ids = np.random.default_rng(0).integers(shape.vocab, size=2 * shape.steps * shape.batch * shape.context)
    (folder / "ids.txt").write_text(" ".join(map(str, ids)))
    return {
        "data.train": [folder / "ids.txt"],
        "data.seq_len": shape.context,
        "data.holdout_max_bytes": 1000,
        "tokenizer.kind": "ids",
        "tokenizer.vocab_size": shape.vocab,
        "model.num_layers": shape.layers,
        "model.width": shape.width,
        "model.num_heads": shape.heads,
        "model.dtype": shape.dtype,
        "optim.warmup_steps": 0,
        "train.batch_size": shape.batch,
        "train.steps": shape.steps + shape.steps // 5,
        "log.every": shape.steps // 5,
        "log.progress": False,
    }


def main(name: str) -> None:
    shape = SHAPES[name]
    for _ in sys.stdin:
        runtime.matmul_flops.cache_clear()  # In the first round the other workers are still importing, which halves it.
        with tempfile.TemporaryDirectory() as scratch:
            folder = RunFolder(Path(scratch, "run"))
            result = jaxformer.train("nanogpt_cpu", folder.path, overrides=overrides(shape, Path(scratch)))
            if result["status"] != "done":
                sys.exit(result["reason"])
            # Each line covers as many steps, so the harmonic mean is all their tokens over all their time.
            timed = [row for row in read_metrics(folder.metrics) if row["step"] > shape.steps // 5]
            rates = {
                key: statistics.harmonic_mean([row[f"speed/{key}"] for row in timed])
                for key in ("tokens_per_second", "utilisation")
            }
            facts = {"version": jax.__version__, "parameters": folder.required_manifest().parameters}
        print(json.dumps(rates | facts), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
