"""Classification as it really comes: rare classes, several labels, and scores that a constant guess cannot hide in."""

import csv
import json
import random
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from sklearn import metrics as sklearn
from sklearn.utils.class_weight import compute_class_weight
from support import assert_trees_close, tiny_fields, typed
from tasks import write

import jaxformer
from jaxformer.checkpoints import migration
from jaxformer.core.errors import UserError
from jaxformer.data.examples import records_of
from jaxformer.data.strata import stratified_buckets
from jaxformer.data.values import value_of
from jaxformer.evaluation import by_class
from jaxformer.objectives.model import Model
from jaxformer.reporting import classes, evaluation
from jaxformer.training.corpus import prepare
from jaxformer.training.trainer import Trainer

SIZES = {"billing": 120, "login": 40, "bug": 20, "sales": 16, "<b>legal": 4}
WEIGHTS = "objective.classify.class_weights"


def texts(count, seed=0):
    rng = random.Random(seed)
    return [" ".join("".join(rng.choices("abcdefgh", k=4)) for _ in range(3)) for _ in range(count)]


def tickets(sizes=SIZES):
    labels = list(Counter(sizes).elements())
    return [{"text": text, "label": label} for text, label in zip(texts(len(labels)), labels, strict=True)]


def tagged(count=80):
    rng = random.Random(1)
    shares = {"a": 0.6, "b": 0.3, "c": 0.1}
    return [{"text": text, "label": [x for x in shares if rng.random() < shares[x]]} for text in texts(count)]


def table(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *((row["text"], row["label"]) for row in rows)])
    return path


def fields(data, more=None):
    source = data if isinstance(data, str) else write("data.jsonl", data)
    usual = {"objective.name": "classify", "model.family": "encoder", "tokenizer.kind": "byte", "train.steps": 1}
    return tiny_fields(source) | usual | {"train.batch_size": 8} | (more or {})


@pytest.mark.parametrize("seed", range(3))
def test_each_class_is_held_out_by_its_share_and_copies_stay_together(seed):
    rows = tickets(SIZES | {"alone": 1})
    rows += [rows[-1], *({"text": row["text"], "label": "login"} for row in rows[:10])]
    corpus = prepare(typed(fields(rows, {"data.split_seed": seed})))
    held = {"billing": 12, "login": 5, "bug": 2, "sales": 2, "<b>legal": 1, "alone": 0}
    assert corpus.counts["label_counts"]["eval"] == held
    train, scored = ({x["text"] for x in records_of(corpus.texts, corpus.split, side)} for side in (False, True))
    assert not train & scored


def test_many_tiny_classes_do_not_swell_the_held_out_side():
    contents = {bucket: Counter([0, f"class {bucket // 2}"]) for bucket in range(400)}
    held = stratified_buckets(contents, 0.1)
    assert 40 <= len(held) == len({bucket // 2 for bucket in held}) <= 41


def test_classes_that_share_every_bucket_are_still_held_out_by_their_share():
    rng = np.random.default_rng(0)
    sizes = rng.poisson([50, 10, 0.05], (2000, 3))
    contents = {at: +Counter(dict(zip("abc", row.tolist(), strict=True))) for at, row in enumerate(sizes)}
    np.testing.assert_allclose(sizes[stratified_buckets(contents, 0.1)].sum(0) / sizes.sum(0), 0.1, atol=0.01)


def test_folders_from_before_the_stratified_split_keep_theirs():
    former = {"data.stratify": False, "data.label_separators": ""}
    manifest = {"jaxformer_format": 3, "identity": {"objective.name": "classify"}, "data": {"label_counts": {}}}
    assert migration.upgraded("manifest.json", manifest)["kept_defaults"].items() >= former.items()
    index = {"jaxformer_format": 3, "base": {"objective.name": "classify"}}
    assert migration.upgraded("sweep.json", index)["kept_defaults"].items() >= former.items()
    today = manifest | {"model": {"chat_rules": typed(fields(tickets())).data.chat_rules}}
    assert migration.upgraded("manifest.json", today) == today


@pytest.mark.parametrize(
    ("cell", "labels"),
    [
        *((cell, ["a", "b"]) for cell in (["b", "a", "a"], "a; b;", "a|b", "b,a", "['a' 'b']", '["a", "b"]')),
        *((cell, []) for cell in ([], "", "[]", [0, 0, 0])),
        *((cell, ["0", "2"]) for cell in ([0, 2], [1.0, 0.0, 1.0], [True, False, True])),
        (3, ["3"]),
        (None, ""),
    ],
)
def test_the_forms_of_several_labels(cell, labels):
    assert value_of("classes", cell, {}, False, None) == labels


@pytest.mark.parametrize("label", [["bug", "login"], "bug;login", "bug, login", "['bug']"])
def test_a_list_is_not_made_a_class(label):
    rows = tickets() + [{"text": text, "label": label} for text in texts(5, seed=1)]
    with pytest.raises(UserError, match="multi_label=True"):
        prepare(typed(fields(rows)))


def test_a_class_may_have_a_comma_in_its_name():
    assert not prepare(typed(fields(tickets({"arts, crafts": 20, "toys": 20})))).warnings
    rows = tickets({"arts, crafts": 20, "arts": 20})
    assert prepare(typed(fields(rows, {"data.label_separators": ""}))).task.labels == ("arts", "arts, crafts")


@pytest.mark.parametrize("weights", ["bug", "bug=0", "bug=nan", "balanced,bug=2", "bug=1,bug=2", "bugs=2"])
def test_bad_class_weights_are_refused(weights):
    with pytest.raises(UserError, match="class_weights"):
        Trainer(fields(tickets(), {WEIGHTS: weights.split(",")})).batch(0)


def loss_cases():
    """Our loss and gradient at random logits, each with what PyTorch needs for its own."""
    for several in (False, True):
        for weights, smoothing in ((["balanced"], 0.0), (["b=3" if several else "bug=3"], 0.2), ([], 0.0)):
            more = {WEIGHTS: weights, "model.multi_label": several, "objective.classify.label_smoothing": smoothing}
            trainer = Trainer(fields(tagged() if several else tickets(), more))
            corpus, features = trainer.corpus, trainer.batch(0)
            labels, trained = corpus.task.labels, [x["label"] for x in records_of(corpus.texts, corpus.split, False)]
            expected = [3.0 if weights and label in ("b", "bug") else 1.0 for label in labels]
            if weights == ["balanced"] and several:
                expected = [sum(label not in x for x in trained) / sum(label in x for x in trained) for label in labels]
            elif weights == ["balanced"]:
                expected = compute_class_weight("balanced", classes=np.array(labels), y=trained).tolist()

            def minimised(logits, objective=trainer.config.objective.name, features=features):
                scores = objective(Model(lambda _: SimpleNamespace(logits=lambda: logits)), features)
                trained = scores.losses.get("weighted_loss", scores.losses["loss"])
                return sum(term.sum / term.weight for term in scores.losses.values()), trained.sum / trained.weight

            logits = np.random.default_rng(0).normal(0, 2, (8, len(labels))).astype(np.float32)
            gradient, loss = jax.jit(jax.grad(minimised, has_aux=True))(logits)
            targets = features["targets"] if several else features["targets"][:, 0]
            yield (loss, gradient), (logits, targets, expected, smoothing)


@pytest.mark.slow
def test_losses_and_gradients_equal_pytorchs(peer):
    ours, cases = zip(*loss_cases(), strict=True)
    for found, expected in zip(ours, peer("peer_classes.class_losses", cases), strict=True):
        for mine, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(mine, theirs, atol=1e-6, rtol=1e-5)


@pytest.mark.slow
def test_weights_are_exact_across_micro_batches_and_leave_the_held_out_loss_alone():
    def stepped(more):
        trainer = Trainer(fields(tickets(), {"optim.name": "sgd", "optim.warmup_steps": 0, "optim.lr": 0.3} | more))
        before = trainer.evaluate(state := trainer.init())["eval/loss"]
        return before, trainer.manifest.task, trainer.step(state)[0].params

    balanced = {WEIGHTS: ["balanced"]}
    plain, whole, parts = map(stepped, ({}, balanced, balanced | {"train.microbatches": 4}))
    assert_trees_close(parts[2], whole[2], atol=1e-6)
    assert whole[:2] == plain[:2]
    with pytest.raises(AssertionError):
        assert_trees_close(plain[2], whole[2])


@pytest.mark.parametrize("seed", range(3))
def test_scores_equal_scikit_learns(seed):
    rng, names = np.random.default_rng(seed), np.array(list("abcd"))
    right, given = rng.choice(names[:3], 60, p=[0.8, 0.15, 0.05]), rng.choice(names[[0, 1, 3]], 60)
    flags = rng.random((2, 60, 4)) < [[[0.5, 0.3, 0.1, 0.1]], [[0.5, 0.3, 0.2, 0]]]
    lists = [[names[row].tolist() for row in side] for side in flags]
    for sides, arrays in (((right.tolist(), given.tolist()), (right, given)), (lists, flags)):
        rows = [{"target": a, "prediction": b, "exact_match": a == b} for a, b in zip(*sides, strict=True)]
        found = by_class.details(rows)
        columns = [[each[name] for each in found["classes"]] for name in (*by_class.SCORES, "support")]
        np.testing.assert_allclose(
            columns, sklearn.precision_recall_fscore_support(*arrays, average=None, zero_division=0)
        )
        answer = found["majority"]["label"]
        constant = [np.isin(names, answer) if isinstance(answer, list) else answer] * 60
        assert found["majority"]["metrics"]["f1"] == pytest.approx(
            sklearn.f1_score(arrays[0], constant, average="macro")
        )
        if "confusion" in found:
            matrix = [[count for count, _ in cells] for _, cells in classes.confusion_matrix(found)]
            assert matrix == sklearn.confusion_matrix(*arrays).tolist()
            assert found["majority"]["metrics"]["accuracy"] == np.mean(right == "a")
    picks = rng.integers(60, size=60)
    scores, picked = by_class.multi_label_scores(rows)(picks), flags[:, picks]
    assert scores["exact_match"] == pytest.approx(sklearn.accuracy_score(*picked))
    for name, average in (("micro_f1", "micro"), ("f1", "macro")):
        assert scores[name] == pytest.approx(sklearn.f1_score(*picked, average=average, zero_division=0))


@pytest.mark.slow
def test_a_model_that_predicts_one_class_says_so_everywhere():
    rows = [row | {"text": f"<script>\x1b[2J {row['text']}"} for row in tickets()]
    more = {"eval.task": "classify", "train.steps": 20, "data.seq_len": 8, "data.holdout_copies": "keep"}
    run = jaxformer.train(fields(table("tickets.csv", rows), more), "run")  # It sees only the texts' common start.
    ending = "\n".join(classes.run_lines(run))
    assert "predicts 'billing'" in ending
    assert f"accuracy {12 / 21:.4f}" in ending
    assert "\x1b" not in ending

    result = jaxformer.evaluate("run", "classify", "tickets.csv", workdir="scored")
    assert result["also_in_train"] >= 179
    assert result["majority"]["metrics"] == pytest.approx(
        {k: result["metrics"][k] for k in result["majority"]["metrics"]}
    )
    assert result["mistakes"][0]["target"] == "<b>legal"
    assert "majority class" in "".join(evaluation.lines(result))
    for folder in ("run", "scored"):
        summary = jaxformer.report(folder)
        page = Path(summary["report"]).read_text()
        assert "every example" in str(summary["warnings"])
        assert "Confusion matrix" in page
        assert "majority class" in page
        assert "&lt;script&gt;" in page
        assert "<script>" not in page
        assert "<b>legal" not in page
        assert "\x1b" not in page

    stored = {key: x for key, x in result.items() if key not in ("classes", "majority", "confusion", "mistakes")}
    Path("scored/evaluation.json").write_text(json.dumps(stored))
    assert "by_class" not in jaxformer.report("scored")
    assert list(evaluation.lines(stored))
    plain = jaxformer.train(fields("tickets.csv", more | {"eval.task": "loss"}), "plain")
    assert "no more accurate than the majority" in "".join(classes.run_lines(plain))
    assert "majority class" in Path(jaxformer.report("plain")["report"]).read_text()


@pytest.mark.slow
def test_several_labels_from_a_table_to_scores_and_to_a_student():
    rows = [{"text": f"{''.join(x['label']):z<3} {x['text']}", "label": ";".join(x["label"])} for x in tagged(200)]
    more = {"model.multi_label": True, "eval.task": "classify", "train.steps": 150, "train.batch_size": 16}
    more |= {"data.seq_len": 5, "model.pooling": "mean", WEIGHTS: ["balanced"]}
    run = jaxformer.train(config := fields(table("tags.csv", rows), more), "run")
    assert run["metrics"]["eval/exact_match"] == run["metrics"]["eval/micro_f1"] == 1
    result = jaxformer.evaluate("run", "classify", "tags.csv")
    assert result["count"] == 200
    assert result["also_in_train"] >= 170
    assert result["ci95"]["f1"][0] < 1
    assert list(result["metrics"]) == ["micro_f1", "precision", "recall", "f1", "exact_match"]
    assert "majority class" in Path(jaxformer.report("run")["report"]).read_text()

    taught = Trainer(config | {"objective.teacher": "run", "objective.teacher_weight": 1.0})
    unweighted = Trainer(config | {"objective.teacher": "run", "objective.teacher_weight": 1.0, WEIGHTS: []})
    norms = [each.step(each.init())[1]["train/grad_norm"] for each in (taught, unweighted)]
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)  # All of the gradient is the teacher's.
    assert typed({"model.pretrained": "run", "objective.name": "classify"}).model.multi_label
    assert not typed({"model.pretrained": "run", "objective.name": "regress"}).model.multi_label


@pytest.mark.slow
def test_images_take_several_labels_and_weights():
    from PIL import Image

    rng = np.random.default_rng(0)
    rows = [{"image": f"{at}.png", "labels": row["label"]} for at, row in enumerate(tagged(30))]
    for row in rows:
        Image.fromarray(rng.integers(256, size=(8, 8, 3), dtype=np.uint8)).save(row["image"])
    more = {"objective.name": "classify_image", "model.family": "vit", "model.multi_label": True}
    more |= {"model.vit.image_size": 8, "model.vit.patch_size": 4, "eval.task": "classify"}
    jaxformer.train(fields(rows, more | {"objective.classify_image.class_weights": ["balanced"]}), "run")
    result = jaxformer.evaluate("run", "classify", "data.jsonl")
    assert {x["label"]: x["support"] for x in result["classes"]} == Counter(x for row in rows for x in row["labels"])
    assert result["mistakes"][0]["text"].endswith(".png")
