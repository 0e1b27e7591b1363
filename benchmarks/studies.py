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
from jaxformer.reporting.formats import markdown_table
from jaxformer.sweeps.comparison import FLATTERED

DOCS = Path(__file__).resolve().parent.parent / "docs"
STUDIES = [
    *("positions", "norms", "feed_forwards", "attention", "experts", "lstm", "vocabularies", "optimizers", "scaling"),
    *("pretraining", "adaptation", "distillation", "translation", "decoding", "retrieval", "modern"),
    "reinforcement",
]
MORE_METRICS = {"positions": ["eval/nats_per_token"]}
MORE_TABLES = {"norms": "Effects", "scaling": "Scaling"}
PLOTS = {"scaling": plots.scaling, "adaptation": plots.against_parameters}
COSTS = {
    "experts": ("trained", "tokens"),
    "modern": ("trained", "tokens"),
    "lstm": ("trained", "FLOPs"),
    "vocabularies": ("trained", "tokens"),
    "adaptation": ("trained", "seconds", "memory", "forgetting"),
}


def columns(name: str, summary: dict[str, Any]) -> table.TextTable:
    """The arms' results, beside what they cost where that is part of the question."""
    prices = table.price_rows(summary)
    places = [prices[0].index(what) for what in COSTS.get(name, ())]
    more = [[row[place] for place in places] for row in prices]
    if name == "attention":
        runs = [next(t for t in summary["trials"] if t["overrides"] == arm["overrides"]) for arm in summary["arms"]]
        sizes = (jaxformer.inspect(run["workdir"], length=64)["cache_bytes"] for run in runs)
        more = [["cache of a row, KiB"], *([f"{size / 1024:.1f}"] for size in sizes)]
    return [[row[0], *row[2:], *own] for row, own in zip(table.arm_rows(summary), more, strict=True)]


def section(name: str, folder: Path) -> str:
    question, _, design = (ast.get_docstring(ast.parse(shipped.find("experiments", name).read_text())) or "").partition(
        "\n\n"
    )
    parts = [f"## {question}", design, f"`jaxformer sweep {name}`"]
    for number, metric in enumerate([None, *MORE_METRICS.get(name, ())]):
        summary = jaxformer.report(folder, metric=metric, output=folder / "studies.csv")
        plot = f"studies/{name}{'_' * bool(number)}{number or ''}.png"
        (DOCS / plot).write_bytes(image([PLOTS.get(name, plots.differences)(summary)], "png", dpi=100))
        parts += [f"With `--metric={metric}` on its `report`:"] * bool(metric) + [
            markdown_table(columns(name, summary))
        ]
        more = table.more_tables(summary).get(MORE_TABLES.get(name, ""))
        notes = [f"{arm['label']}: {arm['note']}." for arm in summary["arms"] if arm["n"] < summary["arms"][0]["n"]]
        notes += [text for text in summary["warnings"] if text != FLATTERED.format(summary["metric"])]
        parts += [markdown_table(more[0]) if more else "", " ".join(notes), f"![{question}]({plot})"]
    return "\n\n".join(filter(None, parts))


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
        page.write_text("\n\n".join(text.strip() for text in [introduction, *texts.values()]) + "\n")


if __name__ == "__main__":
    main()
