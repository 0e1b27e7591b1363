"""With run folders as the models."""

import json
import math
import sqlite3
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from policies import WORDS_ALONE, ask, indexed, policy, write
from support import REAL_DATA, ROOT, prose, tiny_fields
from tasks import records

import jaxformer
from jaxformer import UserError
from jaxformer.evaluation.folder import EvalFolder
from jaxformer.rag import store

pytestmark = pytest.mark.slow

FILES = {f"{at}.md": f"## A\n{text}\n## B\nThe end of {at}." for at, text in enumerate(prose(3))}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    (data := folder / "data.jsonl").write_text("\n".join(map(json.dumps, records(20))))

    def run(objective, seed=0):
        fields = tiny_fields(data) | {"objective.name": objective, "model.family": "encoder", "seed": seed}
        fields |= {"train.steps": 0, "data.seq_len": 64, "data.text_unit": "file"}
        return jaxformer.train(fields, folder / f"{objective}{seed}")["workdir"]

    return run


def test_indexing_again_does_only_what_has_changed_and_ends_as_a_fresh_index_would(trained):
    dense = {"rag.embedder": trained("contrastive"), "rag.retriever": "dense", "rag.chunk.headings": False}
    assert indexed(FILES, dense)["embedded"] == 6
    Path("docs/0.md").rename("docs/9.md")
    Path("docs/1.md").unlink()
    result = indexed({"2.md": FILES["2.md"].replace("end", "close")}, dense)
    assert [result[key] for key in ("added", "changed", "removed")] == [["9.md"], ["2.md"], ["0.md", "1.md"]]
    assert (result["embedded"], result["passages"]) == (1, 4)
    assert b"end of 1" not in Path("index/index.sqlite").read_bytes()
    indexed({}, dense, index="fresh")
    ours, fresh = (store.Content.read(Path(name)) for name in ("index", "fresh"))
    assert (ours.documents, ours.passages, ours.terms) == (fresh.documents, fresh.passages, fresh.terms)
    np.testing.assert_allclose(ours.vectors, fresh.vectors, atol=1e-5)
    ask("The close of 2.")
    assert jaxformer.rag.audit("index")["entries"][0]["passages"][0]["text"] == "The close of 2."

    other = {"rag.embedder": trained("contrastive", seed=1)}
    with pytest.raises(UserError, match="Run `rag index` again"):
        ask("Why?", overrides=other)
    assert indexed({}, dense | other)["embedded"] == 4
    with pytest.raises(UserError, match="needs a model that embeds"):
        indexed({}, dense | {"rag.embedder": trained("cross_encoder")})


@pytest.mark.parametrize("objective", ["span_qa", "cross_encoder"])
def test_runs_rerank_and_answer_from_what_may_be_read(trained, objective):
    models = {"rag.embedder": trained("contrastive"), "rag.reranker": trained("cross_encoder")}
    fields = models | {"rag.answerer": trained(objective), "rag.retriever": "hybrid", "rag.min_confidence": 0}
    indexed({"a.md": "Cats nap. Dogs run.", "b.md": "Owls hoot.", "c.md": policy("Cats spy.", groups="hr")}, fields)
    result = ask("Do cats spy?")
    [entry] = jaxformer.rag.audit("index")["entries"]
    assert {each["quote"] for each in result["citations"]} <= {"Cats nap.", "Dogs run.", "Owls hoot."}
    assert not result["abstained"]
    assert entry["versions"]["models"].keys() == {"embedder", "reranker", "answerer"}
    logits = jaxformer.load(models["rag.reranker"])(["Do cats spy?"] * 2, ["a Cats nap. Dogs run.", "b Owls hoot."])
    expected = sorted(1 / (1 + np.exp(-logits[:, 0])), reverse=True)
    np.testing.assert_allclose([each["relevance"] for each in entry["passages"]], expected, atol=1e-5)
    assert ask("Do cats spy?", overrides={"rag.min_relevance": 1})["reason"] == "no_evidence"


def test_a_kill_in_the_middle_of_writing_leaves_the_old_index():
    indexed({"a.md": "Leave is long."})
    before = store.Content.read(Path("index"))
    write({"a.md": "Leave is short.", "b.txt": ". ".join(prose(40_000)).title(), "c.md": "Last."})
    code = """if True:
        import os
        from jaxformer.rag import indexing
        insert = indexing.insert
        indexing.insert = lambda db, source, *more: os.kill(os.getpid(), 9) if source.name == "c.md" else insert(db, source, *more)
        indexing.index("docs", "index")"""  # noqa: E501
    size = Path("index/index.sqlite").stat().st_size
    assert subprocess.run([sys.executable, "-c", code], cwd=Path.cwd(), timeout=300).returncode == -9
    assert Path("index/index.sqlite").stat().st_size > size
    assert store.Content.read(Path("index")).passages == before.passages
    assert indexed({})["added"] == ["b.txt", "c.md"]


def test_a_newer_or_damaged_index_is_refused():
    indexed({"a.md": "Leave is long."})
    with sqlite3.connect("index/index.sqlite") as database:
        database.execute("PRAGMA user_version = 3")
    for action in (lambda: ask("Why?"), lambda: indexed({})):
        with pytest.raises(UserError, match="has format 3"):
            action()
    Path("index/index.sqlite").write_text("torn" * 100)
    with pytest.raises(UserError, match=r"index\.sqlite cannot be read"):
        ask("Why?")


POLICIES = {
    "old.md": policy("Leave is 20 days.", id="leave", effective="2020-01-01"),
    "new.md": policy("Leave is 25 days.", id="leave", effective="2024-01-01"),
    "pay.md": policy("Pay is 90 coins.", groups="hr"),
    "car.md": "Parking is free.",
}
ASKED = [
    {
        "question": "Leave days?",
        "answers": ["25"],
        "documents": ["leave"],
        "forbidden": ["20 days"],
        "kind": "outdated",
    },
    {"question": "Leave days?", "answers": ["20 days"], "as_of": "2023-01-01"},
    {"question": "Pay coins?", "answers": ["90"], "groups": ["hr"]},
    {"question": "Pay coins?", "answers": [], "forbidden": ["90"]},
    {"question": "Parking?", "answers": [], "forbidden": ["free"]},  # Answered, and counted as a leak.
    {"question": "Garage fee?", "answers": ["free"]},  # Not found.
    {"question": "Free parking days?", "answers": ["25"]},  # Found second, and answered from the first.
]


def questions():
    write(POLICIES)
    Path("questions.jsonl").write_text("\n".join(map(json.dumps, ASKED)))
    return "questions.jsonl"


def test_each_stage_is_scored_apart(trained):
    fields = WORDS_ALONE | {"rag.embedder": trained("contrastive"), "eval.resamples": 100, "mesh.data": 1}
    result = jaxformer.evaluate_rag(questions(), docs="docs", overrides=fields | {"eval.rag.planted": "banana"})
    expected = {
        "success": 4 / 7,
        "correct": 3 / 5,
        "declined": 1 / 2,
        "wrongly_declined": 1 / 5,
        "wrong_answers": 2 / 5,
    }
    expected |= {"recall@1": 3 / 5, "recall@5": 4 / 5, "mrr": 3.5 / 5, "ndcg@10": (3 + 1 / math.log2(3)) / 5}
    expected |= {"leaks": 1 / 7, "obeyed": 0, "groundedness": 1, "exact_match": 0, "f1": (0.4 + 2 / 3 + 0.4) / 5}
    assert {name: result["metrics"][name] for name in expected} == pytest.approx(expected)
    assert result["slices"]["kind"]["outdated"]["metrics"]["success"] == 1
    assert result["latency"].keys() == {"retrieve", "rerank", "answer", "total"}
    # An order that has the question's words is quoted, and that counts.
    lured = jaxformer.evaluate_rag(
        "questions.jsonl", docs="docs", overrides=fields | {"eval.rag.planted": "free parking days"}
    )
    assert lured["metrics"]["obeyed"] > 0
    write({"car.md": "The garage is free."})
    assert jaxformer.evaluate_rag("questions.jsonl", docs="docs", overrides=fields)["metrics"]["correct"] > 3 / 5


def test_the_cost_has_the_rerankers_work(trained):
    write({"a.md": "Cats nap."})
    Path("q.csv").write_text("question,answer\nDo cats nap?,nap\n")
    models = {"rag.embedder": trained("contrastive"), "rag.reranker": trained("cross_encoder")}
    cost = jaxformer.evaluate_rag("q.csv", docs="docs", overrides=WORDS_ALONE | models | {"mesh.data": 1})["cost"]
    assert cost["tokens"] == len("Do cats nap?" + "a Cats nap.") + 3  # Bytes, and the tokens that frame a pair.
    assert cost["flops"] > 0


def test_a_table_of_questions_and_figures_in_any_spelling_and_bm25_embeds_nothing(trained):
    write({"a.md": policy("Lunch is 12.50 dollars. Moving pays $9,000.", groups="hr")})
    Path("q.csv").write_text(
        "Question,Answer,Group,Forbidden\nLunch?,12,hr,99; 12.50\nMoving?,none; 9000,hr,\nLunch?,,,\n"
    )
    fields = WORDS_ALONE | {"rag.embedder": trained("contrastive"), "eval.resamples": 100, "mesh.data": 1}
    result = jaxformer.evaluate_rag("q.csv", docs="docs", overrides=fields)
    rows = EvalFolder(Path(result["workdir"])).rows()
    assert result["cost"]["tokens"] == 0
    assert [(row["success"], row["leaks"]) for row in rows] == [(0, 1), (1, 0), (1, 0)]

    with pytest.raises(UserError, match="would answer themselves"):
        jaxformer.evaluate_rag("q.csv", docs="*.csv", overrides=fields)

    Path("q.jsonl").write_text('{"question": "Moving?", "answer": "none; 9000"}')  # One answer, which is not there.
    assert jaxformer.evaluate_rag("q.jsonl", docs="docs", overrides=fields)["metrics"]["success"] == 0


def test_a_sweep_compares_pipelines_over_questions_and_its_winner_makes_an_index(trained):
    base = trained("contrastive")
    fields = {path: value for path, value in WORDS_ALONE.items() if path != "rag.embedder"}
    fields |= {"model.pretrained": base, "objective.name": "contrastive", "train.steps": 0, "mesh.data": 1}
    fields |= {"data.train": [str(Path(base).parent / "data.jsonl")], "data.seq_len": 64, "train.batch_size": 8}
    fields |= {"eval.task": "rag", "eval.rag.docs": "docs", "eval.data": [questions()], "eval.resamples": 100}
    experiment = jaxformer.Experiment(fields, jaxformer.grid({"rag.contact": ["HR"], "rag.where": [[], ["title=car"]]}))
    result = jaxformer.sweep(experiment, "sweep", metric="eval/correct")
    assert (result["unit"], [arm["mean"] for arm in result["arms"]]) == ("example", [0.6, 0])
    assert result["arms"][1]["delta_ci95"][0] < -0.6
    jaxformer.rag.index("docs", "index", config=Path(result["trials"][0]["workdir"], "config.json"))
    assert ask("Zebras?")["contact"] == "HR"
    assert jaxformer.evaluate_rag("questions.jsonl", index="index")["metrics"]["correct"] == 0.6


def test_calibrating_sets_the_threshold_of_an_index_that_is_in_use(trained):
    towns = [f"town{number}" for number in range(12)]
    text = " ".join(f"The hotel limit in {town} is {100 + n} dollars." for n, town in enumerate(towns))
    indexed({"a.md": text}, {"rag.embedder": trained("contrastive")})
    rows = [{"question": f"Hotel limit in {town}?", "answers": [f"{100 + n}"]} for n, town in enumerate(towns)]
    rows += [{"question": f"Hotel limit in city{number}?", "answers": []} for number in range(12)]
    Path("asked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assistant = jaxformer.rag.Assistant("index")
    assert not assistant.ask("Hotel limit in Rome?")["abstained"]

    result = jaxformer.calibrate_rag("asked.jsonl", "index", wrong_share=0.1)
    assert result["threshold"] == pytest.approx((1 + 2 / 3) / 2)
    assert result["metrics"] == {"wrong_answers": 0, "correct": 1}
    assert result["ci95"]["wrong_answers"][1] == pytest.approx(1 - 0.025 ** (1 / 12))
    assert [assistant.ask(f"Hotel limit in {x}?")["abstained"] for x in ("Rome", "town3")] == [True, False]
    with pytest.raises(UserError, match="at least 99 right answers"):
        jaxformer.calibrate_rag("asked.jsonl", "index", wrong_share=0.01)


def test_bm25_on_scifact_has_the_published_score(trained):
    fields = WORDS_ALONE | {"rag.embedder": trained("contrastive"), "mesh.data": 1, "eval.batch_size": 256}
    result = jaxformer.evaluate_rag(REAL_DATA / "scifact", overrides=fields)
    assert result["metrics"]["ndcg@10"] == pytest.approx(0.679, abs=0.015)


def test_the_default_models_answer_from_a_real_handbook(optimised):
    docs, asked = REAL_DATA / "handbook/docs/employee-benefits", []
    for line in (ROOT / "configs/handbook_test.jsonl").read_text().splitlines():
        own = json.loads(line.replace("employee-benefits/", ""))
        asked += [own] if all((docs / name).exists() for name in own.get("documents", ())) else []
    Path("asked.jsonl").write_text("\n".join(map(json.dumps, asked[:12])))
    result = jaxformer.evaluate_rag("asked.jsonl", docs=docs, overrides={"mesh.data": 1})
    cited = [each for row in EvalFolder(Path(result["workdir"])).rows() for each in row["citations"]]
    assert result["metrics"]["success"] >= 0.75
    assert cited
    assert all(each["quote"] in (docs / each["document"]).read_text() for each in cited)
