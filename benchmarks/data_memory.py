"""Peak memory, time and bytes read, at a first and a second start, as the corpus grows. Linux only."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SIZES_MB = (50, 500)
# /proc/self/io counts what the process asked for, whether or not the kernel had it cached.
TRAIN = """
import json, re, resource, sys
import jaxformer
result = jaxformer.train("lm_tiny", sys.argv[1], overrides=json.loads(sys.argv[2]))
assert result["status"] == "done"
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
print(re.search(r"rchar: (\\d+)", open("/proc/self/io").read())[1])
"""


def write_corpus(path: Path, megabytes: int) -> None:
    """Random words, in lines of 500 bytes."""
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        for _ in range(megabytes):
            text = rng.choice(np.frombuffer(b"etaoinshr  ", np.uint8), 10**6).tobytes().decode()
            lines = (text[start : start + 500] for start in range(0, len(text), 500))
            file.writelines(
                f'{{"text": "{line[13:]}"}}\n' if path.suffix == ".jsonl" else f"{line[1:]}\n" for line in lines
            )


def main() -> None:
    print("| Corpus | Start | Peak memory | Time | Read, with imports |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as compiled:
        environment = os.environ | {
            "JAX_COMPILATION_CACHE_DIR": compiled,
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        # The first, small corpus only fills the compilation cache, so that no measured run compiles.
        for suffix, megabytes in ((suffix, size) for suffix in ("txt", "jsonl") for size in (3, *SIZES_MB)):
            with tempfile.TemporaryDirectory() as scratch:
                path = Path(scratch, f"corpus.{suffix}")
                write_corpus(path, megabytes)
                fields = {"data.train": str(path), "cache_dir": scratch, "eval.every": 0, "log.progress": False}
                for start in ("first", "second") if megabytes in SIZES_MB else ("warm-up",):
                    began = time.perf_counter()
                    command = [sys.executable, "-c", TRAIN, f"{scratch}/{start}", json.dumps(fields)]
                    peak, read = map(float, subprocess.check_output(command, env=environment).split())
                    figures = f"{peak:.0f} MiB | {time.perf_counter() - began:.0f} s | {read / 1e6:.0f} MB"
                    if megabytes in SIZES_MB:
                        print(f"| {megabytes} MB .{suffix} | {start} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
