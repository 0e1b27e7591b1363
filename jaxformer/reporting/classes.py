"""A classifier's scores by class, its confusions and its mistakes, as rows of text under a header."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.evaluation.by_class import SCORES, named
from jaxformer.sweeps.classes import constant_guess, of_run

MOST_CLASSES = 30
MOST_ARMS = 8
MISTAKES_IN_TERMINAL = 5

Scored = dict[str, Any]  # An evaluation's result, or the part of it that `sweeps.classes.by_class` keeps.


def printable(text: str) -> str:
    """On one line. Labels and texts come from data, whose control codes must not reach a terminal."""
    return "".join(sign if sign.isprintable() else repr(sign)[1:-1] for sign in " ".join(text.split()))


def _score(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def majority(scored: Scored) -> str:
    guess = scored["majority"]
    scores = ", ".join(f"{name} {x:.4f}" for name, x in guess["metrics"].items() if name in scored["metrics"])
    return f"Always predicting the majority class ({printable(named(guess['label']))}) gives {scores}."


def _shown(scored: Scored) -> list[dict[str, Any]]:
    """Of many classes, those with the lowest F1."""
    classes = scored.get("classes", [])
    if len(classes) <= MOST_CLASSES:
        return classes
    return sorted((x for x in classes if x["f1"] is not None), key=lambda x: (x["f1"], -x["support"]))[:MOST_CLASSES]


def _class_title(scored: Scored) -> str:
    count, shown = len(scored["classes"]), len(_shown(scored))
    return "class" if count == shown else f"class (the worst {shown} of {count:,})"


def class_rows(scored: Scored) -> list[list[str]]:
    return [[_class_title(scored), *SCORES, "support", "predicted"]] + [
        [printable(x["label"]), *(_score(x[name]) for name in SCORES), f"{x['support']:,}", f"{x['predicted']:,}"]
        for x in _shown(scored)
    ]


def arm_rows(arms: list[Scored]) -> tuple[list[list[str]], str]:
    """Each class's F1 under each arm, and the table's note. Without scores by class it has only the accuracies."""
    note = " ".join(dict.fromkeys(map(majority, arms)))
    if "seed" in arms[0]:
        note = f"Each arm's first finished seed. {note}"
    if not (full := [arm for arm in arms if "classes" in arm][:MOST_ARMS]):
        scores = [[x["label"], *(_score(y["metrics"]["accuracy"]) for y in (x, x["majority"]))] for x in arms]
        return [["arm", "accuracy", "majority class"], *scores], note
    f1 = [{x["label"]: x["f1"] for x in arm["classes"]} for arm in full]
    header = [_class_title(full[0]), "support", *(f"F1, {arm['label']}" for arm in full)]
    rows = [
        [printable(x["label"]), f"{x['support']:,}", *(_score(each.get(x["label"])) for each in f1)]
        for x in _shown(full[0])
    ]
    return [header, *rows], f"{note} The support is the first arm's."


def confusion_matrix(scored: Scored) -> list[tuple[str, list[tuple[int, float]]]]:
    """For each true class, the count and the share of each prediction. It is empty if there are too many classes."""
    if "confusion" not in scored or len(classes := scored["classes"]) > MOST_CLASSES:
        return []
    counts = Counter({(x["target"], x["prediction"]): x["count"] for x in scored["confusion"]})
    return [
        (printable(a["label"]), [(n := counts[a["label"], b["label"]], n / max(a["support"], 1)) for b in classes])
        for a in classes
    ]


def confusion_rows(scored: Scored) -> list[list[str]]:
    """The most frequent confusions."""
    wrong = sorted(
        (x for x in scored.get("confusion", ()) if x["target"] != x["prediction"]), key=lambda x: -x["count"]
    )
    rows = [[printable(x["target"]), printable(x["prediction"]), f"{x['count']:,}"] for x in wrong[:MOST_CLASSES]]
    return [["label", "predicted", "examples"], *rows]


def mistake_rows(scored: Scored) -> list[list[str]]:
    return [["text", "label", "predicted", "probability of the label", "record"]] + [
        [
            *map(printable, (x["text"], named(x["target"]), named(x["prediction"]))),
            f"{x['target_probability']:.2g}",
            printable(x["place"] or "-"),
        ]
        for x in scored["mistakes"]
    ]


def lines(scored: Scored) -> Iterator[str]:
    yield majority(scored)
    if "classes" not in scored:
        return
    rows = class_rows(scored)
    width = max(len(row[0]) for row in rows)
    for label, *cells in rows:
        yield f"  {label:<{width}}" + "".join(f"{cell:>11}" for cell in cells)
    if mistakes := mistake_rows(scored)[1 : 1 + MISTAKES_IN_TERMINAL]:
        yield "The worst mistakes:"
    for text, label, predicted, *_ in mistakes:
        yield f"  {label}, taken for {predicted}: {text}"


def run_lines(result: dict[str, Any]) -> Iterator[str]:
    """What the end of a classifier's run adds to its metrics."""
    workdir = storage.path(result["workdir"])
    if result["status"] != "done" or not (manifest := RunFolder(workdir).manifest()):
        return
    for part, title in (("eval", "validation"), ("test", "test")):
        if scored := of_run(workdir, manifest, result["metrics"], part):
            yield f"On the {title} data:"
            yield from lines(scored)
            yield from constant_guess(scored)
