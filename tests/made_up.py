"""Sweeps whose results are drawn, and not trained."""

import dataclasses
import json
from pathlib import Path

import numpy as np

from jaxformer.checkpoints.manifest import Manifest
from jaxformer.checkpoints.result import RunResult
from jaxformer.core import record
from jaxformer.sweeps.local import Local
from jaxformer.sweeps.outcomes import Arm, Outcome
from jaxformer.sweeps.plan import make_plan
from jaxformer.sweeps.runner import Launch

MANIFEST = {
    "code": {"sha256": "a"},
    "libraries": {},
    "devices": {},
    "pretrained": {},
    "first_source": "",
    "identity": {},
    "model": {"head": "vocabulary"},
    "data": {},
    "directory": "",
    "precision": {"dtype": "float32", "matmul_precision": "highest", "auto": []},
    "history": [],
    "warnings": [],
    "parameters": 1,
    "task": {"settings": {}, "of_loss": {}, "counts_tokens": True},
    "hashes": {"source": "", "eval_data": "", "tokenizer": ""},
}
HERE = Path()


def outcome(value, seed=0, manifest=MANIFEST, objective="causal_lm", pauses=None):
    """A value of None is a seed that diverged."""
    metrics = {"eval/loss": value, "eval/bits_per_byte": value}
    result = {"status": "diverged" if value is None else "done", "step": 8, "metrics": metrics}
    return Outcome(
        HERE,
        seed,
        RunResult.from_json(result),
        Manifest.from_json(manifest),
        {"objective.name": objective},
        pauses=pauses or {},
    )


def arm(values, objective="causal_lm", code="a", task=(), overrides=(), parameters=1, **hashes):
    manifest = MANIFEST | {"code": {"sha256": code}, "task": MANIFEST["task"] | dict(task), "parameters": parameters}
    manifest["hashes"] = MANIFEST["hashes"] | hashes
    return Arm(dict(overrides), [outcome(value, seed, manifest, objective) for seed, value in enumerate(values)])


def sweep_folder(experiment, workdir, loss):
    """Each trial's files as a run leaves them. `loss(config)` is where its curve ends, before the seed's noise."""
    experiment = dataclasses.replace(experiment, widen=0)  # Nothing here would run what widening adds.
    launch = Launch(make_plan(experiment, {}), Path(workdir), None, Local())
    Path(workdir).mkdir()
    Path(workdir, "sweep.json").write_text(json.dumps(launch.index))
    rng, counts = np.random.default_rng(0), {"parameters": 10**5, "trainable_parameters": 10**5}
    configs = {kind: record.to_flat(trial.config) for kind, trial in launch.plan.kinds.items()}
    for trial in launch.plan.trials:
        steps, end = trial.config.train.steps, loss(trial.config) + rng.normal(0, 0.01)
        rows = [
            {"step": step, "speed/tokens_per_second": 1e4}
            | dict.fromkeys(["train/loss", "eval/loss"], end + 1 - (step / steps) ** 0.3)
            for step in range(steps // 3, steps + 1, steps // 3)
        ]
        files = {
            "config.json": record.nest(configs[trial.kind] | launch.plan.arms[trial.arm] | {"seed": trial.config.seed}),
            "manifest.json": {"jaxformer_format": 1}
            | launch.checked.manifests[trial.kind].to_json()
            | counts
            | {"tokens_per_step": 512, "flops_per_step": 3e8, "identity": {"trial": trial.name}},
            "result.json": {
                "status": "done",
                "step": steps,
                "params_sha256": trial.name,
                "metrics": {"eval/loss": end},
            },
            "cost.json": {"seconds": steps / 20, "memory_bytes": 2**23},
        }
        (folder := Path(workdir, trial.name)).mkdir()
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return workdir
