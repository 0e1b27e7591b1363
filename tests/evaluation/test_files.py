"""What tasks read from files as people save them. No model is needed."""

import subprocess
import sys
from pathlib import Path

import pytest
from policies import write
from support import typed

from jaxformer import UserError
from jaxformer.evaluation.command import prepare
from jaxformer.evaluation.folder import identity
from jaxformer.evaluation.scoring import Evaluation
from jaxformer.training.resolve import resolve

BEIR = {"corpus.jsonl": '{"_id": "d", "text": "A"}', "queries.jsonl": '{"_id": "q", "text": "B"}'}


def read(task, source, **fields):
    config = typed({"eval.task": task} | fields)
    return [item.fields for item in config.eval.task.read([source], config).items]


@pytest.mark.parametrize(
    "cell",
    ["['a b' 'c']", "[ 'a b', 'c' ]", "{'text': array(['a b', 'c'], dtype=object), 'answer_start': array([0, 4])}"],
)
def test_answers_in_a_cell_are_each_a_reference(cell):
    Path("a.csv").write_text(f'question,answers\nWho?,"{cell}"\nWhich?,[1]\n')
    assert [each["answers"] for each in read("answer", "a.csv")] == [["a b", "c"], ["[1]"]]


def test_a_bad_score_in_a_table_with_no_header_is_named():
    Path("a.csv").write_text("a,b,1\nc,d,n/a\n")
    with pytest.raises(UserError, match=r"line 2: the field \"score\" must hold a number"):
        read("similarity", "a.csv")


def test_a_public_beir_folder_with_its_header_in_words():
    write(BEIR | {"qrels/test.tsv": "Query ID\tCorpus ID\tScore\nq\td\t2.0\nq\td\t2\n"}, "data/set")
    assert [each["relevant"] for each in read("retrieval", "public:set", **{"data.dir": "data"})] == [{"d": 2}]


@pytest.mark.parametrize(
    ("lines", "words"), [("q\td\t0.5", "line 2: the score 0.5 is no whole"), ("q\td\t1\nq\td\t0", "line 3: an earlier")]
)
def test_a_doubtful_judgement_is_refused(lines, words):
    with pytest.raises(UserError, match=words):
        read("retrieval", write(BEIR | {"qrels/test.tsv": f"query-id\tcorpus-id\tscore\n{lines}"}))


@pytest.mark.slow
def test_evaluating_imports_no_reader_of_documents():
    script = "import sys, jaxformer.evaluation; print({'markdown_it', 'bs4', 'pypdf'} & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120).stdout == "set()\n"
    )


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("rag.top_k", "rag.top_k has no effect here"),
        ("optim.lr", "optim.lr has no effect here"),
        ("evl.limit", "Did you mean eval.limit"),
        ("eval.limt", "Unknown field eval.limt. Did you mean eval.limit"),
    ],
)
def test_a_field_of_a_section_that_the_task_lacks_is_refused(path, words):
    with pytest.raises(UserError, match=words):
        prepare("", "perplexity", "a.txt", {path: "2"})


def test_the_command_and_a_run_give_a_task_the_same_identity():
    Path("a.jsonl").write_text('{"question": "Who?", "answers": ["Ann"], "context": "Ann did."}\n')
    fields = {"rag.top_k": "2", "rag.reranker": "none", "rag.answerer": "none", "decode.beams": "2", "eval.limit": "1"}
    of_command = prepare("", "rag", "a.jsonl", fields)[1]
    of_run = Evaluation.of(resolve({"eval.task": "rag"}, fields)[0], ["a.jsonl"])
    assert not hasattr(of_command.config, "optim")
    assert of_command.settings()["rag.top_k"] == 2
    assert identity(of_command, None) == identity(of_run, None)
