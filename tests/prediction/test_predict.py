"""`predict` keeps a file as it was, and adds what `eval` predicts."""

import csv
import dataclasses
import datetime
import json
import tracemalloc
from pathlib import Path

import numpy as np
import PIL.Image
import pyarrow
import pyarrow.parquet
import pytest
import scipy
import soundfile
from support import loaded, prose, tiny_fields
from tasks import records, write

import jaxformer
from jaxformer import UserError
from jaxformer.prediction import command, inputs

ENCODER = {"model.family": "encoder", "model.num_layers": 1}
LABELS = ["cat", "other", "third"]
NEW = ["prediction", "confidence", *(f"probability_{label}" for label in LABELS)]


@pytest.fixture(scope="module")
def classifier():
    return loaded(ENCODER | {"model.labels": LABELS}, head="sequence")


def trained_on(model, **columns):
    return dataclasses.replace(model, usage=model.usage._replace(columns=tuple(columns.items())))


def table(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.reader(file))


def save(rows, path="in.csv"):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().split("\n")[:-1]]


def predicted(model, rows, **overrides):
    return lines(jaxformer.predict(model, write("in.jsonl", rows), overrides=overrides)["output"])


def evaluated(model, task, **overrides):
    result = jaxformer.evaluate(model, task, "in.jsonl", overrides=overrides | {"eval.resamples": 100})
    return result, lines(Path(result["workdir"], "predictions.jsonl"))


def column(rows, name="prediction"):
    return [row[name] for row in rows]


def test_a_table_keeps_its_rows_and_columns(classifier, monkeypatch):
    monkeypatch.setattr(inputs, "WINDOW_CHARACTERS", 30)
    rows = [
        ["", "id", "Review", "note", "note", "Prediction", "text"],
        ["0", "007", 'a "cat", and\na dog', "1.50", "-3", "mine", "no"],
        ["1", "1e5", " ", "", "x", "", "no"],
        [""] * 7,
        ["3", "NA", "long " * 40, "TRUE", "é🙂", "", "no"],
        ["4", "", "bird", "", "", "", "no"],
    ]
    result = jaxformer.predict(trained_on(classifier, text="Review"), save(rows))
    assert (result["output"], result["inputs"]) == ("in.predictions.csv", {"text": "Review"})
    assert (result["rows"], result["empty"], result["truncated"]) == (5, 2, 1)
    written = table(result["output"])
    assert [row[:7] for row in written] == rows
    assert written[0][7:] == [f"{name}_2" for name in NEW]
    assert written[2][7:] == written[3][7:] == [""] * 5
    expected = scipy.special.softmax(classifier([rows[at][2] for at in (1, 4, 5)]), axis=1)
    np.testing.assert_allclose([list(map(float, written[at][9:])) for at in (1, 4, 5)], expected, atol=1e-5)


@pytest.mark.parametrize(("name", "content"), [("in.csv", "text\na\n\ntext\n"), ("in.txt", "a\n\ntext\n")])
def test_in_one_column_every_line_is_a_row(classifier, name, content):
    Path(name).write_text(content)
    rows = lines(jaxformer.predict(classifier, name, "out.jsonl")["output"])
    assert [(row["text"], row["prediction"] is None) for row in rows] == [("a", False), ("", True), ("text", False)]


def test_no_cell_of_a_csv_is_a_formula(classifier):
    cells = ["=1+1", "@SUM(A1)", "-2+3", "+cmd|x", "-2.5e-3", "-", "a=b"]
    result = jaxformer.predict(classifier, save([["text", "=A1"], *([cell, cell] for cell in cells)]))
    safe = ["'=A1", "'=1+1", "'@SUM(A1)", "'-2+3", "'+cmd|x", "-2.5e-3", "-", "a=b"]
    assert column(table(result["output"]), 1) == safe
    assert "formulas: 9" in result["warnings"][0]
    assert column(lines(jaxformer.predict(classifier, "in.csv", "out.jsonl")["output"]), "text") == cells


def test_json_and_parquet_keep_their_types(classifier, monkeypatch):
    monkeypatch.setattr(inputs, "WINDOW_CHARACTERS", 1)
    rows = [{"text": "a", "n": None, "mixed": 1}, {"text": None, "n": 2, "mixed": "007", "late": {"a": [1]}}]
    assert [{name: row[name] for name in row if name not in NEW} for row in predicted(classifier, rows)] == rows
    jaxformer.predict(classifier, "in.jsonl", "out.csv")
    assert table("out.csv")[2][:4] == ["", "2", "007", '{"a": [1]}']
    jaxformer.predict(classifier, "in.jsonl", "out.parquet")
    written = pyarrow.parquet.read_table("out.parquet").to_pydict()
    assert (written["n"], written["mixed"], written["late"]) == ([None, 2], ["1", "007"], [None, {"a": [1]}])

    days = [datetime.date(2020, 1, 2), None]
    given = pyarrow.table({"n": pyarrow.array([1, None], pyarrow.int8()), "text": ["a", ""], "day": days})
    pyarrow.parquet.write_table(given, "in.parquet")
    written = pyarrow.parquet.read_table(jaxformer.predict(classifier, "in.parquet")["output"])
    assert written.select(given.column_names).equals(given)
    assert written.column_names[3:] == NEW


def test_an_output_is_whole_or_absent_and_never_the_users(classifier, monkeypatch):
    save([["text"], ["a"], ["b"]])
    with pytest.raises(UserError, match="which is being read"):
        jaxformer.predict(classifier, "in.csv", "in.csv")
    monkeypatch.setattr(inputs, "WINDOW_CHARACTERS", 0)
    jaxformer.predict(classifier, "in.csv", "out/a.csv")
    before, plain = Path("out/a.csv").read_bytes(), command._predictions

    def interrupted(rows, *more):
        if rows[0].cells["text"] == "b":
            raise KeyboardInterrupt
        return plain(rows, *more)

    monkeypatch.setattr(command, "_predictions", interrupted)
    with pytest.raises(KeyboardInterrupt):
        jaxformer.predict(classifier, "in.csv", "out/a.csv")
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == {"a.csv": before}

    monkeypatch.setattr(command, "_predictions", lambda *given: Path("out/a.csv").write_text("mine") and plain(*given))
    assert jaxformer.predict(classifier, "in.csv", "out/a.csv")["output"] == "out/a.1.csv"
    assert (Path("out/a.csv").read_text(), Path("out/a.1.csv").read_bytes()) == ("mine", before)


@pytest.mark.parametrize(
    ("content", "columns", "options", "message"),
    [
        ("a,b\n1,2\n", {"text": "Review"}, {}, 'no column "Review". It has: a, b'),
        ("text,b\n1,2\n3\n", {}, {}, "line 3: it has 1 cells"),
        ("text,b\n", {}, {}, "no rows"),
        ("text,b\n1,2\n", {"pair": "Reply"}, {}, 'trained on pairs.*"Reply"'),
        ("text\na\n", {}, {"output": "out.xlsx"}, "must end in"),
        ("text\na\n", {}, {"overrides": {"decode.beams": 2}}, "decode.beams has no effect"),
        ("text\na\n", {}, {"overrides": {"data.fields.source": "text"}}, "no effect.*reads: text, pair"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(classifier, monkeypatch, content, columns, options, message):
    monkeypatch.setattr(command, "_predictions", None)
    monkeypatch.setattr(inputs, "WINDOW_CHARACTERS", 0)
    Path("in.csv").write_text(content)
    with pytest.raises(UserError, match=message):
        jaxformer.predict(trained_on(classifier, **columns), "in.csv", **options)


def test_classes_agree_with_eval(classifier):
    model = trained_on(classifier, pair="positive")
    rows, (result, scored) = predicted(model, list(records(20))), evaluated(model, "classify")
    assert column(rows) == column(scored)
    for label in LABELS:
        expected = [row["probabilities"][label] for row in scored]
        np.testing.assert_allclose(column(rows, f"probability_{label}"), expected, atol=1e-6)
    assert jaxformer.predict(model, "in.jsonl")["truncated"] == result["truncated"] > 0


@pytest.mark.slow
def test_several_labels_are_those_above_a_half():
    model = loaded(ENCODER | {"model.labels": LABELS, "model.multi_label": True}, head="sequence", scale=1.0)
    texts = prose(12)
    expected = scipy.special.expit(model(texts))
    written = table(jaxformer.predict(model, save([["text"], *zip(texts)]))["output"])[1:]
    np.testing.assert_allclose([list(map(float, row[2:])) for row in written], expected, atol=1e-4)
    assert column(written, 1) == [";".join(np.array(LABELS)[row > 0.5]) for row in expected]


@pytest.mark.slow
def test_scores_and_embeddings_agree_with_eval():
    given = [{"text": row["text"], "text_pair": row["positive"], "score": row["score"]} for row in records(8)]
    model = loaded(ENCODER, head="sequence")
    np.testing.assert_allclose(column(predicted(model, given)), column(evaluated(model, "similarity")[1]), atol=1e-6)
    model = loaded(ENCODER, head="embedding")
    sides = [
        column(predicted(model, given, **{"data.fields.text": name}), "embedding") for name in ("text", "text_pair")
    ]
    cosines = [1 - scipy.spatial.distance.cosine(*pair) for pair in zip(*sides, strict=True)]
    np.testing.assert_allclose(cosines, column(evaluated(model, "similarity")[1]), atol=1e-5)


@pytest.mark.slow
def test_tags_agree_with_eval_from_words_and_from_text():
    model = loaded(ENCODER | {"model.labels": ["O", "B-ANIMAL"]}, context=24, head="token", scale=1.0)
    rows = predicted(model, list(records(8)))
    assert column(rows) == column(evaluated(model, "tag")[1])
    text, words = (
        '"The cat\'s dog," (U.S.A) saw.',
        ['"', "The", "cat's", "dog", ",", '"', "(", "U.S.A", ")", "saw", "."],
    )
    plain, split, empty = predicted(model, [{"text": text}, {"tokens": words}, {"text": " "}])
    assert (plain["predicted_words"], plain["prediction"], empty["prediction"]) == (words, split["prediction"], None)


@pytest.mark.slow
@pytest.mark.parametrize("abstains", [False, True])
def test_answers_agree_with_eval(abstains):
    model, fields = loaded(ENCODER, context=32, head="span"), {"eval.span_qa.may_abstain": abstains}
    rows = predicted(model, list(records(12)), **fields)
    assert column(rows) == column(evaluated(model, "span_qa", **fields)[1])
    for row in rows:
        assert row["context"].startswith(row["prediction"], row["prediction_start"])
        assert 0 < row["confidence"] < 1


@pytest.mark.slow
@pytest.mark.parametrize("family", ["decoder", "encoder_decoder"])
def test_generated_text_agrees_with_eval(family):
    model = loaded({"model.family": family, "model.num_layers": 1})
    fields = {"decode.max_new_tokens": 5} | ({"prompt.template": "Q: {{ question }}"} if family == "decoder" else {})
    rows, scored = predicted(model, list(records(6)), **fields), evaluated(model, "summarize", **fields)[1]
    assert (column(rows), column(rows, "stop_reason")) == (column(scored), column(scored, "stop_reason"))


@pytest.mark.slow
def test_replies_agree_with_generate():
    model = loaded({"model.num_layers": 1}, context=96, chats=True)
    model.text.given_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}{% if tools %}{{ tools[0].name }}{% endif %}"
    )
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]
    given = [
        {"instruction": "Add", "input": "1 2", "output": ""},
        {"messages": turns},
        {"messages": turns[:1], "tools": [{"name": "add"}]},
    ]
    expected = jaxformer.generate(model, ["Add\n\n1 2", "Hi", given[2]], max_new_tokens=5)["outputs"]
    rows = predicted(model, given, **{"decode.max_new_tokens": 5})
    assert column(rows) == [output["text"].strip() for output in expected]


@pytest.fixture
def photos():
    Path("photos").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)):
        PIL.Image.fromarray(pixels // (1 + 4 * number)).save(f"photos/{number}.png")
    return [f"photos/{number}.png" for number in range(3)]


@pytest.mark.slow
def test_images_agree_with_eval_in_a_manifest_a_folder_and_parquet(photos):
    model = loaded({"model.family": "vit", "model.num_layers": 1, "model.labels": LABELS}, head="sequence")
    rows = predicted(model, [{"image": name, "label": "cat"} for name in photos])
    expected = column(evaluated(model, "classify")[1], "confidence")
    np.testing.assert_allclose(column(rows, "confidence"), expected, atol=1e-6)
    held = [{"bytes": Path(name).read_bytes()} for name in photos]
    pyarrow.parquet.write_table(pyarrow.table({"image": [*held, None]}), "in.parquet")
    for source, empty in (("photos", []), ("in.parquet", [None])):
        confidences = column(lines(jaxformer.predict(model, source, "out.jsonl")["output"]), "confidence")
        assert confidences == column(rows, "confidence") + empty
    with pytest.raises(UserError, match=r"line 2: .*gone\.png"):
        predicted(model, [{"image": photos[0]}, {"image": "gone.png"}])


@pytest.mark.slow
def test_transcripts_agree_with_eval():
    model = loaded({"model.family": "speech", "model.speech.seconds": 1, "model.num_layers": 1}, context=64)
    for number in range(2):
        soundfile.write(f"{number}.wav", 0.5 * np.sin(np.arange(8000) * (0.1 + number)), 16_000)
    fields = {"decode.max_new_tokens": 4}
    rows = predicted(model, [{"audio": f"{number}.wav", "text": "a"} for number in range(2)], **fields)
    assert column(rows) == column(evaluated(model, "transcribe", **fields)[1], "transcript")


@pytest.mark.slow
def test_memory_does_not_grow_with_the_rows(classifier, monkeypatch):
    monkeypatch.setattr(inputs, "WINDOW_CHARACTERS", 2**18)
    peaks = []
    for count in (200, 200, 2000):  # The first compiles.
        save([["text", "more"], *([f"cat {n % 10}", "x" * 5000] for n in range(count))])
        tracemalloc.start()
        jaxformer.predict(classifier, "in.csv")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.slow
def test_a_run_reads_pairs_only_if_it_has_learnt_from_pairs():
    pairs = [{"premise": text, "hypothesis": "a cat", "label": n % 2} for n, text in enumerate(prose(8))]
    singles = [{"premise": row["premise"], "label": row["label"]} for row in pairs]
    for name, rows in (("pairs", pairs), ("singles", singles)):
        fields = tiny_fields(write(f"{name}.jsonl", rows)) | {"data.eval": f"{name}.jsonl", "train.steps": 1}
        jaxformer.train(fields | ENCODER | {"objective.name": "classify"}, name)
    with pytest.raises(UserError, match=r"trained on pairs, and singles\.jsonl"):
        jaxformer.predict("pairs", "singles.jsonl")
    with pytest.raises(UserError, match=r"trained on pairs, and singles\.jsonl"):
        jaxformer.evaluate("pairs", "classify", "singles.jsonl")
    assert len(predicted("pairs", singles, **{"data.fields.pair": "-"})) == len(singles)
    alone, beside = ([row["confidence"] for row in predicted("singles", rows)] for rows in (singles, pairs))
    assert alone == beside
    assert evaluated("singles", "classify")[0]["settings"]["data.fields.pair"] == "-"
