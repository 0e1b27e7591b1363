"""The time to nanoGPT's loss on Tiny Shakespeare: `shakespeare_record` against that recipe in PyTorch, in turns.

Each is a whole process. Ours starts with no compilation cache and no token cache.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from jaxformer.data.public import locate
from jaxformer.training.resolve import resolve

TARGET = 1.88


def timed(*command: Any) -> tuple[float, float]:
    started = time.perf_counter()
    output = subprocess.run(command, capture_output=True, check=True).stdout
    return time.perf_counter() - started, json.loads(output)["metrics"]["eval/loss"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--torch", required=True, help="a Python that has PyTorch")
    parser.add_argument("--seeds", nargs="+", type=int, default=[401, 402, 403], help="ones that no search has used")
    arguments = parser.parse_args()
    config = resolve("shakespeare_record", None)[0]
    text, rounds = locate(config.data.train[0], config), []
    print("| Seed | Seconds | Loss | PyTorch's seconds | Its loss | Ratio |\n|---|---|---|---|---|---|")
    for seed in arguments.seeds:
        with tempfile.TemporaryDirectory() as empty:
            flags = [f"--config.seed={seed}", f"--config.cache_dir={empty}/cache", f"--workdir={empty}/run", "--json"]
            ours = timed(sys.executable, "-m", "jaxformer", "train", f"--config=shakespeare_record:data={text}", *flags)
        theirs = timed(arguments.torch, Path(__file__).with_name("torch_nanogpt.py"), text, str(seed))
        rounds.append((*ours, *theirs, theirs[0] / ours[0]))
        print("| {} | {:.1f} | {:.4f} | {:.1f} | {:.4f} | {:.2f} |".format(seed, *rounds[-1]), flush=True)
    means = [statistics.fmean(column) for column in zip(*rounds, strict=True)]
    print("| Mean | {:.1f} | {:.4f} | {:.1f} | {:.4f} | {:.2f} |".format(*means))
    if means[1] > TARGET:
        sys.exit(f"The mean loss is over {TARGET}, so this is no record.")


if __name__ == "__main__":
    main()
