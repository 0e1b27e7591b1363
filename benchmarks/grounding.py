"""Retrieval against published scores, answers on a handbook and on SQuAD 2, and the time of a search."""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from evaluations import DATA

import jaxformer
from jaxformer.evaluation.folder import EvalFolder
from jaxformer.rag import store
from jaxformer.rag.config import RagConfig
from jaxformer.rag.metadata import Metadata
from jaxformer.rag.retrieval import Retriever
from jaxformer.rag.settings import Models, configured
from jaxformer.rag.terms import term_ids
from jaxformer.reporting.evaluation import bracketed

HANDBOOK, CONFIGS = DATA / "handbook/docs", Path(__file__).parent.parent / "configs"
ANSWERERS = (
    "deepset/tinyroberta-squad2",
    "distilbert/distilbert-base-cased-distilled-squad",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "google/flan-t5-small",
)
COLUMNS = ("recall@5", "correct", "declined", "wrong_answers", "exact_match", "f1")
PASSAGES = 100_000


def scored(questions: Path, docs: Path | None, **fields: Any) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    overrides = {f"rag.{name}": value for name, value in fields.items()}
    result = jaxformer.evaluate_rag(questions, docs=docs, overrides=overrides)
    return result, EvalFolder(Path(result["workdir"])).rows()


def line(name: str, result: dict[str, Any], columns: tuple[str, ...]) -> None:
    cells = (bracketed(result["metrics"].get(each), result["ci95"].get(each)) for each in columns)
    print(f"| {name} | {' | '.join(cells)} | {result['latency']['total']['median']:.2f} |", flush=True)


def header(*columns: str) -> None:
    print(f"\n| | {' | '.join(columns)} | Seconds |\n{'|---' * (len(columns) + 2)}|")


def scifact() -> None:
    header(*(columns := ("ndcg@10", "recall@100")))
    for retriever in ("bm25", "dense", "hybrid"):
        line(retriever, scored(DATA / "scifact", None, retriever=retriever, reranker=None)[0], columns)
    line("hybrid, reranked", scored(DATA / "scifact", None)[0], columns)


def answerers() -> None:
    """On the development questions alone. A threshold is the middle one of those that serve them best."""
    print("\n| Answerer | min_confidence | Right | Declined |\n|---|---|---|---|")
    for name in ANSWERERS:
        rows = scored(CONFIGS / "handbook_dev.jsonl", HANDBOOK, answerer=name, min_confidence=0)[1]

        def shares(least: float, rows: list[dict[str, Any]] = rows) -> tuple[float, float]:
            right = [row["correct"] and row["confidence"] >= least for row in rows if row["answerable"]]
            declined = [row["declined"] or row["confidence"] < least for row in rows if not row["answerable"]]
            return float(np.mean(right)), float(np.mean(declined))

        totals = {least / 100: round(sum(shares(least / 100)), 9) for least in range(100)}
        least = statistics.median_low(each for each, total in totals.items() if total == max(totals.values()))
        print(f"| {name} | {least} | {' | '.join(f'{share:.3f}' for share in shares(least))} |", flush=True)


def handbook() -> None:
    header(*COLUMNS)
    result, rows = scored(CONFIGS / "handbook_test.jsonl", HANDBOOK)
    line("Handbook", result, COLUMNS)
    cited = [each for row in rows for each in row["citations"]]
    found = [" ".join(x["quote"].split()) in " ".join((HANDBOOK / x["document"]).read_text().split()) for x in cited]
    print(f"\n{sum(found)} of {len(found)} quotes are in their files.")


def squad() -> None:
    header(*COLUMNS)
    line("SQuAD 2", scored(DATA / "squad-v2/dev-v2.0-part.json", None)[0], COLUMNS)


def made_up(models: Models) -> store.Content:
    """Three sentences of SciFact each. Embedding them all would take an hour, so theirs are sums of random ones."""
    abstracts = [json.loads(each)["text"] for each in (DATA / "scifact/corpus.jsonl").read_text().splitlines()]
    rng, sentences = np.random.default_rng(0), [each for text in abstracts for each in text.split(". ")]
    terms = [term_ids(each, "english").tobytes() for each in sentences]
    picks, embedder = rng.integers(len(sentences), size=(PASSAGES, 3)), models.embedder()
    vectors = rng.standard_normal((len(sentences), len(embedder["probe"])), np.float32)[picks].sum(1)
    documents = [Metadata(str(x), str(x), "", groups=[f"team{x % 10}", "all"]) for x in range(PASSAGES // 10)]
    texts = [json.dumps(["", None, [(sentences[x], None, "") for x in own]]) for own in picks]
    joined = [b"".join(terms[x] for x in own) for own in picks]
    owners, hashes = np.arange(PASSAGES) // 10, [""] * len(documents)
    return store.Content({"embedder": embedder}, documents, hashes, owners, texts, joined, vectors)


def speed() -> None:
    """From a question's text to its hits, with its embedding. Peers: bm25s, and faiss's exact search."""
    import bm25s
    import faiss

    questions = [json.loads(x)["text"] for x in (DATA / "scifact/queries.jsonl").read_text().splitlines()[:100]]
    content = made_up(first := Models(configured()))

    def timed(name: str, search: Any) -> None:
        for _ in range(2):  # The first round compiles, and builds what is built on first use.
            seconds = [-time.perf_counter() + (search(each), time.perf_counter())[1] for each in questions]
        print(f"| {name} | {1000 * np.median(seconds):.1f} | {1000 * np.quantile(seconds, 0.95):.1f} |", flush=True)

    print("\n| Search | Median, ms | 95th percentile |\n|---|---|---|")
    for fields in ({}, {"probes": 16}, {"retriever": "bm25"}, {"retriever": "dense"}):
        retriever = Retriever(content, Models(configured({"rag": fields}), loaded=first.loaded))
        for group in ("all", "team3")[: 2 - ("retriever" in fields)]:
            timed(f"{fields or 'hybrid'}, {group}", lambda x, r=retriever, g=group: r.search(x, [g], "2030-01-01", 10))
    words, flat = bm25s.BM25(k1=RagConfig.k1, b=RagConfig.b), faiss.IndexFlatIP(content.vectors.shape[1])
    words.index([list(map(str, np.frombuffer(each, "<i8"))) for each in content.terms], show_progress=False)
    flat.add(content.vectors)
    timed("bm25s", lambda x: words.retrieve([list(map(str, term_ids(x, "english")))], k=10, show_progress=False))
    timed("faiss, exact", lambda x: flat.search(first.embed([x])[0], 10))


def main() -> None:
    parts = {each.__name__: each for each in (scifact, answerers, handbook, squad, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=parts)
    for part in parser.parse_args().parts:
        parts[part]()


if __name__ == "__main__":
    main()
