"""The search for held-out text in the training text: its precision and recall on planted copies, and its cost."""

import random
import tempfile
import time
import tracemalloc
from pathlib import Path

from evaluations import DATA
from rapidfuzz.distance import LCSseq

from jaxformer.data.copies import Side, copies_in
from jaxformer.data.ingest import read_sources
from jaxformer.data.split import Split
from jaxformer.data.text import hash_of
from jaxformer.objectives.datasets import reading_of
from jaxformer.tokenization.words import words_of
from jaxformer.training.resolve import resolve

PLANTED = 100  # Of each kind.


def edited(words: list[str], share: float, rng: random.Random) -> list[str]:
    """With that share of the words replaced, deleted or followed by another."""
    chosen = set(rng.sample(range(len(words)), max(round(share * len(words)), 1)))
    edits = [rng.choice([["zebra"], [], [word, "zebra"]]) if at in chosen else [word] for at, word in enumerate(words)]
    return [word for edit in edits for word in edit]


KINDS = {
    "case, spacing and punctuation": lambda words, rng: [f"{word.upper()}, " for word in words],
    "5% of the words edited": lambda words, rng: edited(words, 0.05, rng),
    "10% edited": lambda words, rng: edited(words, 0.1, rng),
    "20% edited": lambda words, rng: edited(words, 0.2, rng),
    "a passage of 40 words": lambda words, rng: ["zebra"] * 50 + [word for word in words if words_of(word)][5:45],
}


def search(train: list[str], held_out: list[str]) -> tuple[set[int], float, float]:
    """The hashes of the copies, the processor's seconds, and the most megabytes allocated."""
    with tempfile.TemporaryDirectory() as folder:
        names = [f"{folder}/held_out.txt", f"{folder}/train.txt"]
        for name, lines in zip(names, (held_out, train), strict=True):
            Path(name).write_text("\n".join(lines))
        config = resolve({"cache_dir": folder, "data.text_unit": "line"})[0]
        reading = reading_of(config)
        sides = [Side(shards, reading, Split()) for shards in read_sources(names, config, reading, 1).values()]
        tracemalloc.start()
        start = time.process_time()
        found = copies_in(config, *sides, workers=1).documents
        seconds, peak = time.process_time() - start, tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return found, seconds, peak / 1e6


def is_copy(words: list[str], training: list[list[str]]) -> bool:
    """By brute force: some training line has, in order, 70% of the words or 30 of some 40 in a row."""
    close = [other for other in training if LCSseq.similarity(words, other) >= min(0.7 * len(words), 30)]
    stretches = [words[start : start + 40] for start in range(0, len(words), 2)]
    return any(LCSseq.similarity(words, other) >= 0.7 * len(words) for other in close) or any(
        LCSseq.similarity(stretch, other) >= 30 for other in close for stretch in stretches
    )


def main(folder: Path) -> None:
    train, held_out = (
        [line.strip() for line in (folder / name).read_text().splitlines() if line.strip() and line.strip()[0] != "="]
        for name in ("wiki.test.raw", "wiki.valid.raw")
    )
    rng, planted = random.Random(0), {}
    unused = [line for line in dict.fromkeys(held_out) if len(words_of(line)) >= 12]
    rng.shuffle(unused)
    mixed = list(train)
    for kind, change in KINDS.items():
        planted[kind] = [line for line in unused if "passage" not in kind or len(words_of(line)) >= 80][:PLANTED]
        unused = [line for line in unused if line not in planted[kind]]
        mixed += [" ".join(change(line.split(), rng)) for line in planted[kind]]
    rng.shuffle(mixed)
    found, training = search(mixed, held_out)[0], [words_of(line) for line in mixed]
    for kind, lines in planted.items():
        print(f"{kind}: {sum(hash_of(line) in found for line in lines)} of {len(lines)} found")
    flagged = {line for line in held_out if hash_of(line) in found}
    true = {line for line in held_out if len(words := words_of(line)) >= 8 and is_copy(words, training)}
    print(f"Against brute force, of {len(held_out):,} paragraphs: {len(flagged)} found and {len(true)} true,")
    print(f"precision {len(flagged & true) / len(flagged):.3f}, recall {len(flagged & true) / len(true):.3f}")
    for times in (1, 10, 40):
        _, seconds, peak = search(train * times, held_out)
        print(f"{times * sum(map(len, train)) / 1e6:.1f} MB of training text: {seconds:.2f} s, {peak:.0f} MB")


if __name__ == "__main__":
    main(DATA / "wikitext-2-raw")
