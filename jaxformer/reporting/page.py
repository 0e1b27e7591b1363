"""report.html, one file that opens anywhere with no script and nothing to fetch, and the report's other forms."""

import base64
from collections import Counter
from collections.abc import Callable
from typing import Any

from matplotlib.figure import Figure

from jaxformer.core.errors import UserError
from jaxformer.reporting import formats, plots, table
from jaxformer.reporting.curves import curves
from jaxformer.reporting.drawing import MOST_COLOURS, pdf, svg
from jaxformer.reporting.evaluation import describe_cost
from jaxformer.reporting.table import Summary, TextTable
from jaxformer.reporting.templates import templates
from jaxformer.reporting.terminal import trial_label
from jaxformer.sweeps.outcomes import Results

MOST_ARMS = 120
MOST_TRIALS = 1000
TEXTS = {".md": formats.as_markdown, ".csv": formats.as_csv, ".tex": formats.as_latex}


def figures(results: Results | None, whole: Summary) -> dict[str, Figure]:
    """The figures, by the title of their section. With no `results`, the summary is of evaluations."""
    summary, few, drawn = table.narrowed(whole, MOST_ARMS)[0], table.narrowed(whole, MOST_COLOURS)[0], {}
    if any(arm["delta"] is not None for arm in summary["arms"]):
        drawn["Differences"] = plots.differences(summary)
    if results and any(outcome.config["train.steps"] for arm in results.arms for outcome in arm.started):
        arms = {whole["arms"][place]["label"]: results.arms[place] for place in table.foremost(whole, MOST_COLOURS)}
        drawn["Curves"] = curves(arms, whole["metric"])
    if calibrated := {arm["label"]: arm["reliability"] for arm in few["arms"] if "reliability" in arm}:
        drawn["Calibration"] = plots.reliability(calibrated)
    if any(each["scores"] for race in summary.get("tuning", ()) for each in race["candidates"]):
        drawn["Tuning"] = plots.sensitivity(summary)
    if summary.get("scaling"):
        drawn["Scaling"] = plots.scaling(summary)
    if table.adapts(few) and len({arm["trainable_parameters"] for arm in few["arms"] if arm["mean"] is not None}) > 1:
        drawn["Cost"] = plots.against_parameters(few)
    return drawn


def config_rows(results: Results, whole: Summary) -> TextTable:
    """The resolved fields that differ between arms, so also those that an arm changes by way of another."""
    places = [place for place in table.foremost(whole, MOST_ARMS) if results.arms[place].started]
    configs = [results.arms[place].started[0].config for place in places]
    paths = dict.fromkeys(path for config in configs for path in config if path != "seed")
    differing = [path for path in paths if len({repr(config[path]) for config in configs if path in config}) > 1]
    if not differing:
        return []
    return [["arm", *differing]] + [
        [whole["arms"][place]["label"], *(str(config.get(path, "-")) for path in differing)]
        for place, config in zip(places, configs, strict=True)
    ]


def as_html(results: Results | None, whole: Summary) -> bytes:
    def data(content: bytes, kind: str) -> str:
        return f"data:{kind};base64,{base64.b64encode(content).decode()}"

    environment = templates()
    environment.filters |= {"cost": describe_cost, "trial": trial_label, "note": table.note_of}
    summary, left_out = table.narrowed(whole, MOST_ARMS)
    header, *rows = table.arm_rows(summary)
    started = (outcome for arm in (results.arms if results else ()) for outcome in arm.started)
    # Those that went wrong come first, so that no limit hides them.
    trials = sorted(whole["trials"], key=lambda trial: trial["status"] not in ("failed", "diverged"))
    page = environment.get_template("report.html.jinja").render(
        summary=summary,
        header=header,
        rows=list(zip(rows, summary["arms"], strict=True)),
        method=f"{table.method(summary)} {left_out}",
        tables=table.more_tables(summary),
        images={title: data(svg(figure), "image/svg+xml") for title, figure in figures(results, whole).items()},
        most_curves=MOST_COLOURS if len(whole["arms"]) > MOST_COLOURS else None,
        configs=config_rows(results, whole) if results else [],
        trials=trials[:MOST_TRIALS],
        states=Counter(trial["status"] for trial in trials),
        origin=results.origin if results else {},
        downloads={ending: data(write(whole).encode(), "text/plain;charset=utf-8") for ending, write in TEXTS.items()},
        first=next(started, None),
    )
    return page.encode()


def as_pdf(results: Results | None, summary: Summary) -> bytes:
    if not (drawn := figures(results, summary)):
        raise UserError("There is nothing to plot yet.")
    return pdf(drawn.values())


def _encoded(write: Callable[[Summary], str]) -> Callable[[Any, Summary], bytes]:
    return lambda _, summary: write(summary).encode()


WRITERS = {".html": as_html, ".htm": as_html, ".pdf": as_pdf} | {end: _encoded(text) for end, text in TEXTS.items()}
