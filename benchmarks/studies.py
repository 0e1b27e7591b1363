"""Runs the studies at their CPU size, or resumes them, and rewrites their sections of docs/studies.md."""

import argparse
import ast
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import jaxformer
from jaxformer.core import shipped
from jaxformer.reporting import plots, table
from jaxformer.reporting.drawing import image
from jaxformer.reporting.formats import markdown_table, markdown_text
from jaxformer.reporting.table import Summary, TextTable
from jaxformer.sweeps.comparison import FLATTERED

DOCS = Path(__file__).resolve().parent.parent / "docs"
STUDIES = [
    *("positions", "extrapolation", "norms", "feed_forwards", "attention", "experts", "lstm", "vocabularies"),
    *("optimizers", "modern", "scaling", "pretraining", "adaptation", "distillation", "translation", "decoding"),
    *("retrieval", "reinforcement"),
]
MORE_TABLES = {"norms": "Effects", "scaling": "Scaling"}
PLOTS = {"scaling": plots.scaling, "adaptation": plots.against_parameters}
COSTS = {
    "experts": ("trained parameters", "tokens"),
    "modern": ("trained parameters", "tokens"),
    "lstm": ("trained parameters", "FLOPs"),
    "vocabularies": ("trained parameters", "tokens"),
    "adaptation": ("trained parameters", "seconds", "memory", "forgetting"),
}
VERDICTS = {"better": "better", "equivalent": "equivalent", "worse": "worse", "inconclusive": "undecided"}


def first_trial(summary: Summary, arm: dict[str, Any]) -> dict[str, Any]:
    return next(trial for trial in summary["trials"] if trial["overrides"] == arm["overrides"] and not trial["tunes"])


def short_label(summary: Summary, arm: dict[str, Any]) -> str:
    """Its name, or else the fields that the study is about, without those that were tuned or matched."""
    if name := first_trial(summary, arm)["name"]:
        return name
    adjusted = {"optim.lr", "optim.weight_decay", *(("model.mlp_dim", "train.steps") if summary["matched"] else ())}
    fields = {path.rpartition(".")[2]: value for path, value in arm["overrides"].items() if path not in adjusted}
    if len(fields) == 1 and isinstance(value := next(iter(fields.values())), str):
        return value
    return ", ".join(f"{key}={value}" for key, value in fields.items()) or "the default"


def answer(summary: Summary) -> str:
    if summary["scaling"]:
        exponent = table.scaling_rows(summary)[1][2]
        return f"The loss falls towards a floor as a power of the FLOPs, with the exponent {exponent}."
    baseline, *variants = summary["arms"]
    clauses = []
    for verdict, word in VERDICTS.items():
        if names := [f"*{markdown_text(arm['label'])}*" for arm in variants if arm["verdict"] == verdict]:
            *others, last = names
            clauses.append(f"{', '.join(others)} and {last} are {word}" if others else f"{last} is {word}")
    return f"Against the baseline (*{markdown_text(baseline['label'])}*): {'; '.join(clauses)}."


def columns(name: str, summary: Summary) -> TextTable:
    """The arms' results, beside their tuned learning rates, and what they cost where that is part of the question."""
    rows, arms = table.arm_rows(summary), summary["arms"]
    prices = table.price_rows(summary)
    more = {what: [row[prices[0].index(what)] for row in prices[1:]] for what in COSTS.get(name, ())}
    if summary["tuning"]:
        more = {"learning rate": [f"{arm['overrides'].get('optim.lr', '-')}" for arm in arms]} | more
    if name == "attention":
        caches = (jaxformer.inspect(first_trial(summary, arm)["workdir"], length=64)["cache_bytes"] for arm in arms)
        more["KV cache of 64 tokens, KiB"] = [f"{size / 1024:.1f}" for size in caches]
    added = ([title, *cells] for title, cells in more.items())
    return [[*row, *cells] for row, *cells in zip(rows, *added, strict=True)]


def section(name: str, folder: Path) -> str:
    docstring = ast.get_docstring(ast.parse(shipped.find("experiments", name).read_text())) or ""
    question, _, design = docstring.partition("\n\n")
    summary = jaxformer.report(folder, output=folder / "studies.csv")
    for arm in summary["arms"]:
        arm["label"] = short_label(summary, arm)
    plot = f"studies/{name}.png"
    (DOCS / plot).write_bytes(image([PLOTS.get(name, plots.differences)(summary)], "png", dpi=100))
    command = f"`jaxformer sweep {name}` runs it, with a margin of {summary['design']['margin']:g}."
    parts = [f"## {question}", answer(summary), f"![{question}]({plot})", f"{design}\n{command}".strip()]
    more = table.more_tables(summary).get(MORE_TABLES.get(name, ""))
    parts += [markdown_table(columns(name, summary)), markdown_table(more[0]) if more else ""]
    lost = [arm for arm in summary["arms"] if re.search("diverged|failed", arm["note"])]
    notes = [f"{arm['label']}: {arm['note']}." for arm in lost]
    notes += [text for text in summary["warnings"] if text != FLATTERED.format(summary["metric"])]
    return "\n\n".join(filter(None, [*parts, " ".join(notes)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=STUDIES, help="the other studies' sections stay as they are")
    parser.add_argument("--workdir", type=Path, default=Path("runs/studies"))
    parser.add_argument("--only_page", action="store_true", help="take the folders as they are")
    arguments = parser.parse_args()
    page = DOCS / "studies.md"
    for name in arguments.names:
        folder = arguments.workdir / name
        if not arguments.only_page:
            command = [sys.executable, "-m", "jaxformer", "sweep", name, f"--workdir={folder}", "--on_change=rerun"]
            subprocess.run(command, check=True)
        introduction, *sections = re.split(r"(?m)^(?=## )", page.read_text())
        texts = {re.findall(r"`jaxformer sweep (\w+)`", text)[0]: text for text in sections}
        texts[name] = section(name, folder)
        ordered = [texts[each] for each in STUDIES if each in texts]
        page.write_text("\n\n".join(text.strip() for text in [introduction, *ordered]) + "\n")


if __name__ == "__main__":
    main()
