"""A comparison's tables as Markdown, LaTeX and CSV. In each, a user's text stays text."""

import csv
import io
import re
from typing import Any

from jaxformer.data.cells import without_formula
from jaxformer.reporting import table
from jaxformer.reporting.table import Summary, TextTable

_LATEX = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "±": r"$\pm$"}
_LATEX |= {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_LATEX |= {char: f"\\{char}" for char in "&%$#_{}"} | {char: f"{{{char}}}" for char in "[]*"}  # These may follow \\.


def _tables(summary: Summary) -> dict[str, tuple[TextTable, str]]:
    notes = [f"{arm['label']}: {note}." for arm in summary["arms"] if (note := table.note_of(arm))]
    caption = " ".join([summary["answer"], table.method(summary), *notes, *summary["warnings"]])
    return {summary["question"] or "Arms": (table.arm_rows(summary), caption)} | table.more_tables(summary)


def markdown_text(text: str) -> str:
    """Nothing that a user wrote becomes a link, a tag, a heading, a formula or a table's cell."""
    return re.sub(r"([\\`*<>|#&~$]|\](?=[(\[:])|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown_table(rows: TextTable) -> str:
    header, *lines = (f"| {' | '.join(map(markdown_text, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


def as_markdown(summary: Summary) -> str:
    parts = []
    for title, (rows, note) in _tables(summary).items():
        parts += [f"## {markdown_text(title)}", markdown_table(rows), markdown_text(note)]
    return "\n\n".join(parts) + "\n"


def as_latex(summary: Summary) -> str:
    """It needs the package booktabs."""
    escapes = str.maketrans(_LATEX)

    def text(cell: str) -> str:
        return re.sub(r"(?<![\w}-])-(?=\d)", "$-$", " ".join(cell.split()).translate(escapes))

    parts = []
    for place, (title, (rows, note)) in enumerate(_tables(summary).items()):
        header, *lines = (" & ".join(map(text, row)) + r" \\" for row in rows)
        parts += [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{text(title)}{'.' if title[-1].isalnum() else ''} {text(note)}}}",
            rf"\label{{tab:{title.lower() if place else 'arms'}}}",
        ]
        parts += [rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}", r"\toprule", header, r"\midrule", *lines]
        parts += [r"\bottomrule", r"\end{tabular}", r"\end{table}", ""]
    return "\n".join(parts)


def as_csv(summary: Summary) -> str:
    """The arms, with numbers as numbers."""

    def cell(value: Any) -> Any:
        return value if value is None or isinstance(value, int | float) else without_formula(str(value))

    records, content = arm_records(summary), io.StringIO()
    names = list(dict.fromkeys(name for record in records for name in record))
    csv.writer(content).writerows(map(cell, row) for row in [names, *(map(record.get, names) for record in records)])
    return content.getvalue()


def arm_records(summary: Summary) -> list[dict[str, Any]]:
    margin = summary["design"]["margin"]

    def record(arm: dict[str, Any], cost: dict[str, Any]) -> dict[str, Any]:
        columns = {"arm": arm["label"], "metric": summary["quantity"], "n": arm["n"]}
        columns |= {key: arm[key] for key in ("solved", "reached") if arm.get(key) is not None}
        for name, interval in (("mean", "ci95"), ("delta", "delta_ci95"), ("forgetting", "forgetting_ci95")):
            low, high = arm.get(interval) or (None, None)
            columns |= {name: arm.get(name), f"{name}_low": low, f"{name}_high": high}
        plain = ("p", "p_holm", "verdict", "seeds_needed", "note", "parameters", "trainable_parameters")
        columns |= {key: arm.get(key) for key in plain} | ({"margin": margin} if margin else {})
        return columns | cost | arm["overrides"]

    costs = summary.get("costs") or [{}] * len(summary["arms"])
    return list(map(record, summary["arms"], costs))


def trial_records(summary: Summary, tunes: bool) -> list[dict[str, Any]]:
    """Only a trial that is done has its metrics, so that no mean takes in a diverged one's last numbers."""
    return [
        {key: trial.get(key) for key in ("name", "seed", "tunes", "status", "step", "workdir")}
        | trial["overrides"]
        | (trial["metrics"] if trial["status"] == "done" else {})
        for trial in summary["trials"]
        if bool(trial.get("tunes")) == tunes
    ]
