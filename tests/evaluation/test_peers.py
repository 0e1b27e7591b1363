"""Real models beside transformers, on fixed parts of real data."""

import json
import shutil
from pathlib import Path

import pytest
from evaluations import CASES, GPT2
from support import REAL_DATA
from tasks import write

import jaxformer
from jaxformer.evaluation.command import prepare

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]

ONE = {"mesh.data": 1, "eval.resamples": 100}
TEXTS = ["Hello", "The capital of France is", "Write one short sentence about the sea, please."]
T5_TEXTS = ["Hello", "translate English to German: The house is small.", "Answer: what colour is the sky?"]


@pytest.mark.parametrize(
    ("name", "prompts", "chat", "search"),
    [
        (GPT2, TEXTS, False, {"repetition_penalty": 1.3}),
        ("HuggingFaceTB/SmolLM2-135M-Instruct", TEXTS, True, {}),
        ("google/flan-t5-small", T5_TEXTS, False, {"length_penalty": 0.6}),
    ],
)
@pytest.mark.sampled(3)
def test_greedy_and_beam_outputs_equal_transformers(peer, name, prompts, chat, search):
    model = jaxformer.load(name)
    for beams, more in ((1, {}), (3, search)):
        wanted = peer("generate", name, prompts, chat, max_new_tokens=16, num_beams=beams, **more)
        for size in (4, 1):
            outputs = jaxformer.generate(
                model, prompts, max_new_tokens=16, beams=beams, chat=chat, batch_size=size, **more
            )
            assert [each["tokens"] for each in outputs["outputs"]] == wanted


def part_of(name):
    """The data, and how many of its records count."""
    path = REAL_DATA / CASES[name].data
    if name == "WikiText-2":
        Path("part.txt").write_text(path.read_text()[:3000])
        return "part.txt", None
    if name == "SciFact":
        shutil.copytree(path, "part", copy_function=shutil.copyfile)
        judged = (path / "qrels/test.tsv").read_text().splitlines()[:25]
        Path("part/qrels/test.tsv").write_text("\n".join(judged))
        corpus, wanted = (
            map(json.loads, (path / "corpus.jsonl").read_text().split("\n")[:-1]),
            {row.split()[1] for row in judged},
        )
        write("part/corpus.jsonl", [each for place, each in enumerate(corpus) if each["_id"] in wanted or place < 24])
        return "part", None
    return str(path), {"XQuAD": 8, "LAMBADA": 16}.get(name, 48)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sampled(3)
def test_a_fixed_part_of_each_published_score_equals_transformers(peer, name):
    case, (data, limit) = CASES[name], part_of(name)
    fields, for_peer = ({"eval.max_tokens": 256}, (256, 128)) if name == "WikiText-2" else (case.fields, case.for_peer)
    wanted = peer("score", case.task, case.model, data, limit, *for_peer)
    ours = jaxformer.evaluate(
        case.model, case.task, data, limit=limit, batch_size=48 if limit == 48 else 16, overrides=ONE | fields
    )["metrics"]
    assert {metric: ours[metric] for metric in wanted} == pytest.approx(wanted, rel=1e-4)
    assert min(wanted.values()) > 0


@pytest.mark.parametrize(
    ("task", "data", "count"),
    [
        ("judge", "preferences-pandalm/testset-v1.json", 999),
        ("multiple_choice", "piqa/valid.jsonl", 1838),
        ("multiple_choice", "hellaswag/hellaswag_val_1000.jsonl", 1000),
        ("stereotypes", "crows-pairs/crows_pairs_anonymized.csv", 1508),
        ("code", "humaneval/HumanEval.jsonl.gz", 164),
        ("summarize", "scitldr/test.jsonl", 618),
        ("answer", "squad-v2/dev-v2.0-part.json", 626),
    ],
)
def test_real_files_are_read_whole_as_they_are(task, data, count):
    assert len(prepare("", task, REAL_DATA / data, {})[1].records.items) == count
