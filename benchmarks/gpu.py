"""Every attention backend and llama_1b's train step on one GPU, beside the targets for an H100. Under 8 minutes."""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import jaxformer
from jaxformer.cli import bench
from jaxformer.runs.folder import RunFolder
from jaxformer.runs.metrics import read_metrics

OURS = "flash_gpu"
# Of cuDNN's speed, then of the best other's.
SPEED_TARGETS = {"causal": 0.9, "causal+window": 1.0, "causal+packed": 1.0}
SECONDS, SHARE_OF_ATTENTION = 450, 0.55  # What has not been measured by then is reported as missing.
STEPS_A_LINE, LINES = 5, 4  # The first line of metrics includes compiling, and is not timed.
ONE_GPU = {"train.batch_size": 4, "train.microbatches": 1, "mesh.data": 1, "mesh.fsdp": 1}
TINY_ATTENTION = {"lengths": [64, 128], "head_sizes": [64], "heads": 2, "kv_heads": 1, "window": 16}
TINY_MODEL = {
    "model.num_layers": 1,
    "model.width": 32,
    "model.num_heads": 2,
    "model.num_kv_heads": 1,
    "model.hidden_dim": 64,
    "model.vocab_size": 256,
    "tokenizer.vocab_size": 256,
    "data.seq_len": 32,
}


def train(fields: dict[str, Any], deadline: float) -> dict[str, Any]:
    """Runs the real command on random ids, and ends it before it would write a checkpoint of many gigabytes."""
    config = jaxformer.load_config("llama_1b", fields)
    tokens = config.train.batch_size * config.data.seq_len
    with tempfile.TemporaryDirectory() as scratch:
        ids, folder = Path(scratch, "ids.txt"), RunFolder(Path(scratch, "run"))
        drawn = np.random.default_rng(0).integers(config.model.vocab_size, size=2 * STEPS_A_LINE * LINES * tokens)
        ids.write_text(" ".join(map(str, drawn)))
        fields = fields | {"data.train": ids, "data.holdout_max_bytes": 1000, "tokenizer.kind": "ids"}
        fields |= {"log.every": STEPS_A_LINE, "log.progress": False, "log.tensorboard": False}
        fields |= {"checkpoint.every": 0, "eval.every": 0, "cache_dir": Path(scratch, "cache")}
        command = [sys.executable, "-m", "jaxformer", "train", "--config=llama_1b", f"--workdir={folder.path}"]
        command += [f"--config.{name}={value}" for name, value in fields.items()]
        with subprocess.Popen(command, stdout=sys.stderr) as process:
            try:
                while len(lines := list(read_metrics(folder.metrics))[:LINES]) < LINES:
                    if process.poll() is not None or time.monotonic() > deadline:
                        return {"failure": "it ran out of time" if process.poll() is None else "see the error above"}
                    time.sleep(0.2)
            finally:
                process.kill()
        rate, share = (
            statistics.harmonic_mean([line[f"speed/{name}"] for line in lines[1:]])
            for name in ("tokens_per_second", "utilisation")
        )
        return {
            "backends": (folder.manifest() or {})["attention_backends"],
            "seconds": tokens / rate,
            "tokens_per_second": rate,
            "utilisation": share,
            "losses": [line["train/loss"] for line in lines],
        }


def check_steps(runs: dict[str, dict[str, Any]]) -> str | None:
    """What is wrong, if anything. Both runs see the same batches from the same weights."""
    for name, run in runs.items():
        if "failure" in run:
            return f"the run with {name} failed: {run['failure']}"
    pairs = zip(*(run["losses"] for run in runs.values()), strict=True)
    return None if all(math.isclose(*pair, rel_tol=1e-3) for pair in pairs) else "the two runs' losses differ"


def targets(attention: dict[str, Any], run: dict[str, Any]) -> Iterator[tuple[str, float, float | None, str]]:
    """(what, its target, its figure, against whom). A ratio is the lowest over head sizes and lengths."""
    for mask, target in SPEED_TARGETS.items():
        records = [record for record in attention["results"] if record["mask"] == mask]
        ours = {record["kind"]: record for record in records if record["backend"] == OURS}
        rivals = [r for r in records if r["backend"] != OURS and (mask != "causal" or r["backend"] == "cudnn")]
        ratios = [
            (mine["tflops"] / theirs["tflops"], f"{rival['backend']}, {rival['kind']}, {mine['length']:,} tokens")
            for rival in rivals
            if rival["status"] != "wrong" and rival["kind"] in ours
            for mine, theirs in zip(ours[rival["kind"]]["timings"], rival["timings"], strict=False)
        ]
        sound = ratios and all(record["status"] == "ok" for record in ours.values())
        figure, against = min(ratios) if sound else (None, "")
        untimed = sorted({rival["backend"] for rival in rivals if not rival["timings"]})
        against += f"; not always timed: {', '.join(untimed)}" * bool(sound and untimed)
        yield f"{OURS} over {'cudnn' if mask == 'causal' else 'the best other'}, {mask}", target, figure, against
    yield "llama_1b, model FLOPs utilisation", 0.45, run.get("utilisation"), ""


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes for a CPU, to try this script")
    parser.add_argument("--output", type=Path, help="a file for every figure, as JSON")
    arguments, started = parser.parse_args(), time.monotonic()
    # This process never touches the GPU, so each child has all of its memory.
    command = [sys.executable, "-m", "jaxformer", "bench", "attention", "--json", "--timeout=90"]
    flags = {"masks": list(SPEED_TARGETS), "budget": SECONDS * SHARE_OF_ATTENTION}
    for name, value in (flags | (TINY_ATTENTION if arguments.tiny else {})).items():
        command.append(f"--{name}={','.join(map(str, np.atleast_1d(value)))}")
    if not (printed := subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout):
        return 1
    attention = json.loads(printed)
    bench.show(attention)
    if attention["device"] == "cpu" and not arguments.tiny:
        sys.exit('JAX sees no GPU. Install it with pip install "jax[cuda13]", or try this script with --tiny.')

    runs = {}
    for deterministic in (False, True):
        now = time.monotonic()
        deadline = now + (started + SECONDS - now) / (2 - len(runs))
        fields = ONE_GPU | (TINY_MODEL if arguments.tiny else {}) | {"train.deterministic": deterministic}
        runs[f"train.deterministic={deterministic}"] = train(fields, deadline)
    print("\n| llama_1b | attention | ms a step | tokens/s | utilisation | last loss |\n|---|---|---|---|---|---|")
    for name, run in runs.items():
        if "failure" not in run:
            speed = f"{1000 * run['seconds']:.1f} | {run['tokens_per_second']:,.0f} | {run['utilisation']:.1%}"
            print(f"| {name} | {', '.join(run['backends'])} | {speed} | {run['losses'][-1]:.4f} |")
    fault = check_steps(runs)
    print(f"\nThe train step's check: {fault or 'passed'}.")

    print(f"\n| On {attention['device']} | target for an H100 | measured | lowest against |\n|---|---|---|---|")
    for what, target, figure, against in targets(attention, runs["train.deterministic=False"]):
        verdict = "not measured" if figure is None else f"{figure:.1%}, {'met' if figure >= target else 'missed'}"
        print(f"| {what} | {target:.0%} | {verdict} | {against} |")
    print(f"\nThis took {time.monotonic() - started:.0f} s.")
    if arguments.output:
        arguments.output.write_text(json.dumps({"attention": attention, "train": runs}, indent=2))
    return 0 if bench.succeeded(attention) and not fault else 1


if __name__ == "__main__":
    sys.exit(main())
