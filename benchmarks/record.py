"""The time to nanoGPT's loss on Tiny Shakespeare: its recipe and a tuned one, each in jaxformer and in PyTorch.

Each run is a whole process, which starts with no compilation cache and no token cache.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from racing import machine, timed, with_range
from torch_modes import MODES

from jaxformer.data.public import locate
from jaxformer.training.resolve import resolve

TARGET = 1.88
RECIPES = PLAIN, TUNED = "nanogpt_cpu", "shakespeare_record"


class Run(NamedTuple):
    seconds: float
    loss: float


def run(*command: Any) -> Run:
    with tempfile.TemporaryDirectory() as empty:
        caches = ("JAXFORMER_CACHE", "JAX_COMPILATION_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
        options = {"env": os.environ | {name: f"{empty}/{name}" for name in caches}, "cwd": empty}
        seconds, done = timed(subprocess.run, list(map(str, command)), stdout=subprocess.PIPE, check=True, **options)
    return Run(seconds, json.loads(done.stdout)["metrics"]["eval/loss"])


def race(recipe: str, python: str, seeds: list[int]) -> tuple[list[Run], list[Run]]:
    """The runs of jaxformer and of PyTorch, whose mode is the fastest on the first seed."""
    config = resolve(recipe, None)[0]
    text = Path(locate(config.data.train[0], config)).resolve()

    def of_torch(mode: str, seed: int) -> Run:
        return run(python, Path(__file__).resolve().with_name("torch_record.py"), recipe, mode, text, seed)

    first = {mode: of_torch(mode, seeds[0]) for mode in MODES}
    print(recipe, *(f"{mode} {each.seconds:.1f} s" for mode, each in first.items()), sep=", ", file=sys.stderr)
    mode, ours, theirs = min(first, key=first.get), [], []
    for seed in seeds:
        theirs.append(of_torch(mode, seed) if theirs else first[mode])
        flags = f"--config={recipe}:data={text}", f"--config.seed={seed}", "--config.eval.every=0", "--json"
        ours.append(run(sys.executable, "-m", "jaxformer", "train", *flags))
    cells = (
        f"{statistics.fmean(each.seconds for each in runs):.1f} | {mean_loss(runs):.3f}" for runs in (ours, theirs)
    )
    print(f"| `{recipe}` | {' | '.join(cells)} | {mode} | {gain(ours, theirs)} |", flush=True)
    return ours, theirs


def mean_loss(runs: list[Run]) -> float:
    return statistics.fmean(each.loss for each in runs)


def gain(runs: list[Run], others: list[Run]) -> str:
    return with_range(other.seconds / each.seconds for each, other in zip(runs, others, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True, type=os.path.abspath, help="a Python that has PyTorch")
    parser.add_argument("--seeds", nargs="+", type=int, default=[401, 402, 403], help="ones that no search has used")
    arguments = parser.parse_args()
    print(f"On {machine()}.\n")
    print("| Recipe | jaxformer, s | Loss | PyTorch, s | Loss | Its mode | The framework's gain |\n" + "|---" * 7 + "|")
    plain, tuned = (race(recipe, arguments.torch, arguments.seeds) for recipe in RECIPES)
    print("| The recipe's gain | {} | | {} | | | |".format(*map(gain, tuned, plain)))
    if max(map(mean_loss, tuned)) > TARGET:
        sys.exit(f"A mean loss of {TUNED} is over {TARGET}, so this is no record.")


if __name__ == "__main__":
    main()
