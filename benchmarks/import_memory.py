"""How far loading a model raises a process's peak memory, beside the loaded weights and twice their largest array."""

import re
import subprocess
import sys
from pathlib import Path

MODELS = (
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M",
    "google-bert/bert-base-uncased",
    "google/flan-t5-small",
)


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(name: str) -> int:
    import jax

    import jaxformer.inference.loading

    jax.numpy.zeros(()).block_until_ready()
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before = mebibytes("VmRSS")
    sizes = [array.nbytes / 2**20 for array in jax.block_until_ready(jax.tree.leaves(jaxformer.load(name).params))]
    rise, allowed = mebibytes("VmHWM") - before, sum(sizes) + 2 * max(sizes)
    print(f"| `{name}` | {sum(sizes):.0f} | {rise:.0f} | {allowed:.0f} |")
    return rise > allowed


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(measure(sys.argv[1]))
    print("| Model | Weights, MiB | Rise of the peak | Weights + 2 x the largest |\n|---|---|---|---|", flush=True)
    sys.exit(max(subprocess.run([sys.executable, __file__, name]).returncode for name in MODELS))
