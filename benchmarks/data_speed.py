"""How fast the loader gives training batches from few and from many shards, and how tokenising scales with cores.

python benchmarks/data_speed.py [loader] [tokenising]. It reads WikiText-2 from the data folder, and needs Linux.
"""

import argparse
import hashlib
import json
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from jaxformer.data import tokens
from jaxformer.data.batches import TrainingBatches, prefetched
from jaxformer.training.config import Config
from jaxformer.training.corpus import Corpus, prepare
from jaxformer.training.resolve import resolve

DATA = Path(os.environ.get("JAXFORMER_DATA") or Path(__file__).resolve().parents[2] / "shared" / "data")
SHARDS = (3, 2500)
BATCH_TOKENS = 2**19
ROUNDS = 5
BPE = {"tokenizer.kind": "bpe", "tokenizer.vocab_size": 8192, "tokenizer.sample_bytes": 10**6}
ROW_TOKENS = (256, 1024, 4096)


def write_corpus(path: Path, size: int, paragraphs: int) -> Path:
    """Just under `size` bytes of text. Each document is a run of WikiText's paragraphs, after a number of its own."""
    files = sorted((DATA / "wikitext-2-raw").glob("*.raw"))
    lines = [line for file in files for line in file.read_text("utf-8").splitlines(keepends=True) if line.strip()]
    if not lines:
        raise SystemExit(f"{DATA} has no wikitext-2-raw/*.raw. Name the data folder with JAXFORMER_DATA.")
    rng = np.random.default_rng(0)
    with path.open("w") as file:
        while True:
            start = rng.integers(len(lines))
            text = f"{size}." + "".join(lines[start : start + rng.geometric(1 / paragraphs)])
            if (size := size - len(text.encode())) <= 0:
                return path
            file.write(json.dumps({"text": text}) + "\n")


def config_of(corpus: Path, cache: Path, fields: dict[str, Any]) -> Config:
    return resolve({"data.train": str(corpus), "cache_dir": str(cache)} | fields)[0]


@contextmanager
def on_cores(count: int) -> Iterator[None]:
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)


def in_shards(config: Config, size: int, count: int) -> Corpus:
    """Shards are made smaller than they are in use, where 2,500 hold 40 GB of text."""
    shard = -(-size // count)
    with mock.patch.multiple(tokens, SHARD_BYTES=shard, WINDOW_BYTES=shard // -(-shard // tokens.WINDOW_BYTES) + 1):
        return prepare(config)


def load(corpus: Corpus, first_batch: int, count: int = 8) -> tuple[float, float]:
    """Tokens a second of wall time and of CPU time, as the loop gets them: shuffled, as features, from a thread."""
    config = corpus.task.config
    size = BATCH_TOKENS // config.data.seq_len
    batches = TrainingBatches(corpus.train, corpus.weights, config.seed, size)
    rows = range(first_batch * size, (first_batch + count) * size, size)
    began, used = time.perf_counter(), time.process_time()
    made = prefetched(lambda row: config.objective.name.features(batches.at(row), corpus.task), rows)
    given = sum(features["segment_ids"].size for features in made)
    return given / (time.perf_counter() - began), given / (time.process_time() - used)


def loader(scratch: Path) -> None:
    """Byte tokens are stored like a BPE's, in 16 bits, and 80 million of them are made in seconds."""
    size = SHARDS[-1] * 2**15
    text = write_corpus(scratch / "loader.jsonl", size, 1)
    print("| Row | Tokens a document | Shards | Tokens a second | A second of CPU time |\n|---|---|---|---|---|")
    for length in ROW_TOKENS:
        config = config_of(text, scratch / "loader", {"data.seq_len": length})
        corpora = [in_shards(config, size, count) for count in SHARDS]
        with on_cores(1):  # In turns, so that other work on the machine slows both alike.
            rates = [[load(corpus, 8 * turn) for corpus in corpora] for turn in range(ROUNDS)]
        for corpus, (wall, cpu) in zip(corpora, np.median(rates, axis=0) / 1e6, strict=True):
            stream = corpus.train[0].stream
            shape = f"{length:,} | {stream.tokens // stream.documents:,} | {len(stream.shards) - 1:,}"
            print(f"| {shape} | {wall:.1f}M | {cpu:.1f}M |", flush=True)


def tokenising(scratch: Path, rounds: int) -> None:
    """`prepare` as `train` calls it, with the text read and the tokenizer learnt, and only the affinity changed."""
    cache = scratch / "tokenising"
    config = config_of(write_corpus(scratch / "large.jsonl", 4 * tokens.SHARD_BYTES, 8), cache, BPE)
    with mock.patch("jaxformer.training.corpus.Encoded", side_effect=InterruptedError), suppress(InterruptedError):
        prepare(config)
    seconds: dict[int, list[float]] = {count: [] for count in sorted({1, 2, len(os.sched_getaffinity(0))})}
    digests = set()
    for count in [*seconds] * rounds:
        with on_cores(count):
            began = time.perf_counter()
            corpus = prepare(config)
            seconds[count].append(time.perf_counter() - began)
        shards = corpus.train[0].stream.shards
        digests.add(hashlib.sha256(b"".join((shard / tokens.TOKENS).read_bytes() for shard in shards)).digest())
        for kind in ("tokens", "streams"):
            shutil.rmtree(cache / kind)
    if len(digests) > 1:
        raise SystemExit("The ids differ with the number of cores.")
    total = corpus.counts["train"]["tokens"] + corpus.counts["eval"]["tokens"]
    print(f"\n{total:,} tokens, with the same ids each time.\n\n| Cores | Time | Tokens a second | Speed-up |")
    print("|---|---|---|---|")
    for count, times in seconds.items():
        taken, alone = statistics.median(times), statistics.median(seconds[1])
        print(f"| {count} | {taken:.1f} s | {total / taken / 1e6:.2f}M | {alone / taken:.2f}x |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["loader", "tokenising"])
    parser.add_argument("--rounds", type=int, default=1, help="of tokenising")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        parts = {"loader": loader, "tokenising": lambda folder: tokenising(folder, arguments.rounds)}
        for name in arguments.parts:
            parts[name](Path(scratch))


if __name__ == "__main__":
    main()
