"""Gated DeltaNet and Mamba-2: a training step beside transformers' PyTorch path, and its cost as rows grow."""

import argparse
import sys

import jax
import numpy as np
from racing import race_fastest, timed
from workloads import steps

from jaxformer import Trainer
from jaxformer.parallel import runtime

# torch_recurrences.py builds the same models.
SHARED = {"model.width": 256, "model.num_heads": 4, "model.norm": "rmsnorm", "model.position": "none", "mesh.data": 1}
MIXERS = {
    "gated_deltanet": {"model.gated_deltanet.key_heads": 2, "model.activation": "swiglu", "model.mlp_dim": 512},
    "mamba2": {"model.mlp": "none"},
}
LAYERS, ROWS, LENGTH = 2, 2, 1024  # Of the race.
LENGTHS = [1024, 4096, 16384]
WARM_UP = 2  # Rounds that are not timed.


def trainer(mixer: str, layers: int, rows: int, length: int) -> Trainer:
    sizes = {"model.num_layers": layers, "train.batch_size": rows, "data.seq_len": length}
    return Trainer("lm_tiny", overrides=SHARED | MIXERS[mixer] | sizes | {"model.attention": mixer})


def race(mixer: str, python: str, rounds: int) -> str:
    setup = trainer(mixer, LAYERS, ROWS, LENGTH)
    rows = np.asarray(setup.placed_batch(0)["inputs"]).reshape(ROWS, LENGTH).tolist()
    call = "step", mixer, LAYERS, setup.compiled.static.model.vocab_size, rows
    own, other, ratio, _, theirs, mode = race_fastest(steps(setup, 1), python, call, rounds, "torch_recurrences.py")
    parameters = sum(x.size for x in jax.tree.leaves(setup.compiled.abstract_state.params))
    if parameters != theirs["parameters"]:
        sys.exit(f"The {mixer} models differ in size: {parameters} and {theirs['parameters']} parameters.")
    return f"| `{mixer}` | {1e3 * own:.0f} | {1e3 * other:.0f} | {mode} | {theirs['chunk']} | {ratio} |"


def growth(mixer: str, lengths: list[int]) -> list[str]:
    """The exponent is the slope of a straight line through the logarithms: 1 if linear, and 2 if quadratic."""
    setups = [trainer(mixer, 1, 1, length) for length in lengths]
    works = [steps(setup, 1) for setup in setups]
    rounds = [[timed(work)[0] for work in works] for _ in range(WARM_UP + 3)][WARM_UP:]
    costs = {"ms": 1e3 * np.median(rounds, axis=0), "MiB": [setup.compiled.step_bytes / 2**20 for setup in setups]}
    return [
        f"| `{mixer}`, {unit} | {' | '.join(f'{x:,.0f}' for x in cost)}"
        f" | {np.polyfit(np.log(lengths), np.log(cost), 1)[0]:.2f} |"
        for unit, cost in costs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", default=sys.executable, help="a Python that has transformers, or 'none'")
    parser.add_argument("--mixers", nargs="+", choices=MIXERS, default=list(MIXERS))
    parser.add_argument("--lengths", nargs="*", type=int, default=LENGTHS)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    runtime.keep_freed_memory()
    if arguments.torch != "none":
        print("| Mixer | ms a step | transformers' | Its mode | Its chunk size | Ratio |\n" + "|---" * 6 + "|")
        for mixer in arguments.mixers:
            print(race(mixer, arguments.torch, arguments.rounds), flush=True)
    if arguments.lengths:
        print("\n| Tokens |", *(f"{length:,} |" for length in arguments.lengths), "Exponent |")
        print("|---" * (len(arguments.lengths) + 2) + "|")
        for mixer in arguments.mixers:
            print(*growth(mixer, arguments.lengths), sep="\n", flush=True)


if __name__ == "__main__":
    main()
