"""Training speed beside PyTorch. The contenders stay warm in processes of their own and take turns."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
from pathlib import Path
from typing import Any

from racing import cpuinfo, machine, with_range
from shapes import SHAPES
from torch_modes import MODES

HERE = Path(__file__).parent


def race(commands: dict[str, list[Any]], rounds: int) -> dict[str, list[dict[str, Any]]]:
    results: dict[str, list[dict[str, Any]]] = {name: [] for name in commands}
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        workers = {name: stack.enter_context(subprocess.Popen(command, **pipes)) for name, command in commands.items()}
        for _ in range(rounds + 1):
            for name, worker in workers.items():
                worker.stdin.write("\n")
                results[name].append(json.loads(worker.stdout.readline() or sys.exit(f"{name} failed.")))
    return {name: timed[1:] for name, timed in results.items()}  # The first round compiles, while others import.


def show(shape: str, results: dict[str, list[dict[str, Any]]]) -> None:
    if len({rounds[0]["parameters"] for rounds in results.values()}) > 1:
        sys.exit("The contenders' models differ in size.")
    tokens = SHAPES[shape].batch * SHAPES[shape].context
    rates = {name: [r["tokens_per_second"] for r in rounds] for name, rounds in results.items()}
    ours = results[next(iter(results))]
    ceiling = max(r["tokens_per_second"] / r["utilisation"] for r in ours)
    peers = [own for name, own in rates.items() if "PyTorch" in name]
    best = max(peers, key=statistics.median, default=None)
    print(f"\nShape {shape}: {SHAPES[shape]}, on {machine()}.\n")
    print("| | ms a step | Tokens/s | x the fastest PyTorch (range) | Of the ceiling |\n|---|---|---|---|---|")
    for name, own in rates.items():
        rate = statistics.median(own)
        ratio = with_range(a / b for a, b in zip(own, best, strict=True)) if best else "-"
        label = (
            name.replace(":", f" {results[name][0]['version']}", 1)
            if "PyTorch" in name
            else f"jaxformer, JAX {results[name][0]['version']}"
        )
        print(f"| {label} | {1000 * tokens / rate:.1f} | {rate:,.0f} | {ratio} | {rate / ceiling:.0%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", default=["S", "M"], choices=SHAPES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jax", nargs="+", default=[sys.executable], help="Pythons that have jaxformer")
    parser.add_argument("--torch", default=sys.executable, help="a Python that has PyTorch, or 'none'")
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        if shape.endswith("_bfloat16") and "bf16" not in cpuinfo().get("flags", ""):
            print(f"\nShape {shape} is left out: this processor has no bfloat16 instructions.")
            continue
        commands = {python: [python, HERE / "jax_worker.py", shape] for python in arguments.jax}
        for mode, name in MODES.items() if arguments.torch != "none" else ():
            commands[f"PyTorch: {name}"] = [arguments.torch, HERE / "torch_worker.py", shape, mode]
        show(shape, race(commands, arguments.rounds))


if __name__ == "__main__":
    main()
