"""What `bench machine` tries. Each function runs in a process of its own, and returns its figures or raises."""

import math
import statistics
import threading
from concurrent.futures import Future
from typing import Any

import jax

from jaxformer import api
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.metrics import read_metrics
from jaxformer.checkup.recipes import LINES, STEPS_A_LINE, Machine, write_documents
from jaxformer.inference import generate as generating
from jaxformer.inference.loading import load
from jaxformer.inference.meter import peak_memory
from jaxformer.inference.prompts import prompt_ids
from jaxformer.inference.scoring import likelihoods
from jaxformer.parallel.runtime import CHIPS
from jaxformer.parallel.target import Target, target
from jaxformer.planning import planner
from jaxformer.planning.absent_gpus import installed_plugins
from jaxformer.sweeps.arms import grid
from jaxformer.sweeps.experiment import Experiment
from jaxformer.training.load import load_config

Figures = dict[str, Any]

RATES = [3e-3, 1e-3]
PROMPTS = ["def ", "import os\n", "class Error(", "    return "]


class Failed(Exception):
    """Its second argument, if it has one, is the figures that show the fault."""


def devices() -> tuple[Target, int, str]:
    return target(), jax.device_count(), jax.__version__


def train(machine: Machine, name: str) -> Figures:
    """The first steps of a recipe. The run is left going, and ends with its process, before it writes a checkpoint."""
    fields, folder = machine.recipe(name), RunFolder(machine.scratch / name)
    write_documents(name, fields)
    ended = Future[dict[str, Any]]()

    def run() -> None:
        try:
            ended.set_result(api.train(name, folder.path, overrides=fields))
        except Exception as error:
            ended.set_exception(error)

    (thread := threading.Thread(target=run, daemon=True)).start()
    while len(lines := [line for line in read_metrics(folder.metrics) if line["step"] > 1][:LINES]) < LINES:
        if ended.done():
            raise Failed(ended.result().get("reason", "The run ended early."))
        thread.join(0.2)
    manifest, losses = folder.required_manifest(), [line["train/loss"] for line in lines]
    rate, utilisation = (
        statistics.harmonic_mean([line[f"speed/{figure}"] for line in lines[1:]])
        for figure in ("tokens_per_second", "utilisation")
    )
    figures = {
        "tokens_per_second_per_device": rate / machine.devices,
        "utilisation": utilisation,
        "peak_bytes": peak_memory(jax.local_devices()),
        "attention_backends": manifest.attention_backends,
        "precision": manifest.precision,
        "losses": losses,
    }
    if not losses[-1] < losses[0]:
        raise Failed(f"The loss did not fall in {STEPS_A_LINE * LINES} steps.", figures)
    return figures


def plan(machine: Machine, name: str) -> Figures:
    """On a CPU it plans for one H100, which tries the compiler and leaves nothing to compare with."""
    kind = "H100" if machine.device.platform == "cpu" else machine.device.kind
    if machine.device.platform == "cpu" and not installed_plugins():
        return {"status": "skipped", "reason": 'It needs the GPU compiler: pip install ".[cuda]".'}
    if not (known := [family for family, chip in CHIPS.items() if chip.capability and chip.kind in kind]):
        return {"status": "skipped", "reason": f"It compares the plans for some NVIDIA GPUs, and {kind} is not one."}
    planned = planner.plan(name, f"{known[0]}-{machine.devices}", overrides=machine.recipe(name))
    return {key: planned[key] for key in ("topology", "bytes_per_device", "bytes_available", "attention_backends")}


def stacked_sweep(machine: Machine) -> Figures:
    """Two rates with two seeds under one `vmap`, beside the first of these trials on its own."""
    config = load_config("lm_tiny", machine.small())
    experiment = Experiment(config, grid({"optim.lr": RATES}), seeds=range(2))
    trials = api.sweep(experiment, machine.scratch / "sweep", stack=4)["trials"]
    losses = [_done(trial)["metrics"]["eval/loss"] for trial in trials]
    if not all(RunFolder(machine.scratch / trial["workdir"]).required_manifest().stack for trial in trials):
        raise Failed("The trials finished, but not in a stack.")
    alone = _done(api.train(config, machine.scratch / "alone", overrides={"optim.lr": RATES[0]}))
    figures = {"losses": losses, "first_loss_alone": alone["metrics"]["eval/loss"]}
    if not math.isclose(losses[0], figures["first_loss_alone"], rel_tol=0.02):
        raise Failed("A stacked trial's loss is not that of the same trial alone.", figures)
    return figures


def first_half(machine: Machine) -> Figures:
    """Leaves a whole run, and one that has taken half of its steps."""
    fields = machine.small() | {"train.deterministic": True}
    for name, steps in (("unbroken", fields["train.steps"]), ("resumed", fields["train.steps"] // 2)):
        _done(api.train("lm_tiny", machine.scratch / name, overrides=fields | {"train.steps": steps}))
    return {}


def resume(machine: Machine) -> Figures:
    """Finishes the second run of `first_half` in this new process."""
    fields = machine.small() | {"train.deterministic": True}
    hashes = {
        name: _done(api.train("lm_tiny", machine.scratch / name, overrides=fields))["params_sha256"]
        for name in ("unbroken", "resumed")
    }
    if hashes["unbroken"] != hashes["resumed"]:
        raise Failed("The resumed run's weights differ from the unbroken run's.", hashes)
    return hashes


def generate(machine: Machine) -> Figures:
    """What decoding with the KV cache says of its own text, beside one pass over that text without a cache."""
    folder = machine.scratch / "alone"
    _done(api.train("lm_tiny", folder, overrides=machine.small() | {"optim.lr": RATES[0]}))
    model = load(folder)
    written = generating.generate(model, PROMPTS, max_new_tokens=16 if machine.tiny else 128)
    outputs = written["outputs"]
    pairs = [(prompt_ids(model, text), output["tokens"]) for text, output in zip(PROMPTS, outputs, strict=True)]
    gaps = [
        abs(output["score"] - again.log_probabilities.mean())
        for output, again in zip(outputs, likelihoods(model, pairs, len(pairs)), strict=True)
    ]
    figures = {"new_tokens_per_second": written["cost"]["new_tokens_per_second"], "nats_per_token_apart": max(gaps)}
    if not max(gaps) < 0.05:
        raise Failed("Decoding with the cache gives other probabilities than reading without it.", figures)
    return figures


def _done(result: dict[str, Any]) -> dict[str, Any]:
    if result["status"] != "done":
        raise Failed(f"A run ended as {result['status']}. {result.get('reason', '')}".strip())
    return result
