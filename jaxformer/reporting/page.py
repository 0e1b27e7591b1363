"""report.html, one file that opens anywhere with no script and nothing to fetch, and the report's other forms."""

import base64
import itertools
from collections import Counter
from pathlib import Path
from typing import Any

from jaxformer.core.errors import UserError
from jaxformer.reporting import classes, formats, inline, table
from jaxformer.reporting.chart import COLOURS, DASHES
from jaxformer.reporting.curves import dashes, name_of
from jaxformer.reporting.evaluation import describe_cost
from jaxformer.reporting.figures import FIGURES, MOST_ARMS, Figures, PlotOptions
from jaxformer.reporting.logs import AXES
from jaxformer.reporting.table import Summary, TextTable
from jaxformer.reporting.templates import templates
from jaxformer.reporting.terminal import trial_label
from jaxformer.sweeps.outcomes import Results

MOST_TRIALS = 1000
MOST_STACKED = 12  # Plots in one image.
POINTS = 2000  # Of one chart of curves on the page.
CURVE_BYTES, MOST_VIEWS = 2_500_000, 60  # Once the page's curves reach either, it only names the other metrics.
TEXTS = {".md": formats.as_markdown, ".csv": formats.as_csv, ".tex": formats.as_latex}
ENDINGS = (".html", ".htm", ".pdf", ".svg", ".png", *TEXTS)


def content_of(file: Path, results: Results | None, summary: Summary, options: PlotOptions) -> bytes:
    """The report in the form that the file's ending asks for. With no `results`, the summary is of evaluations."""
    ending = file.suffix.lower()
    if ending in TEXTS:
        if flags := [name for name, value in vars(options).items() if value]:
            raise UserError(f"--{flags[0]} has no effect on tables. Let --output end in .html, .pdf, .svg or .png.")
        return TEXTS[ending](summary).encode()
    if ending in (".html", ".htm"):
        return as_html(results, summary, options)
    from jaxformer.reporting import drawing  # Matplotlib takes half a second to import.

    plots = Figures(results, summary, options, points=None).for_paper(only_first=ending != ".pdf")
    if ending == ".pdf":
        return drawing.pdf(plots)
    if len(plots) > MOST_STACKED:
        raise UserError(f"These are {len(plots):,} plots, too many for one image. Let --output end in .pdf.")
    return drawing.image(plots, ending[1:])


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


def as_html(results: Results | None, whole: Summary, options: PlotOptions) -> bytes:
    def data(text: str) -> str:
        return f"data:text/plain;charset=utf-8;base64,{base64.b64encode(text.encode()).decode()}"

    environment, figures = templates(), Figures(results, whole, options, POINTS)
    environment.filters |= {"cost": describe_cost, "trial": trial_label, "chart": inline.as_html}
    summary, left_out = table.narrowed(whole, MOST_ARMS)
    header, *rows = table.arm_rows(summary)
    started = (outcome for arm in (results.arms if results else ()) for outcome in arm.started)
    # Those that went wrong come first, so that no limit hides them.
    trials = sorted(whole["trials"], key=lambda trial: trial["status"] not in ("failed", "diverged"))
    page = environment.get_template("report.html.jinja").render(
        summary=summary,
        header=header,
        p_title=table.p_title(summary),
        rows=list(zip(rows, summary["arms"], strict=True)),
        method=f"{table.method(summary)} {left_out}",
        tables=table.more_tables(summary),
        plots={name.capitalize(): figures.of(name) for name in FIGURES if name != "curves"},
        classes=classes,
        by_class=[arm for arm in summary.get("by_class", ()) if "classes" in arm][: classes.MOST_ARMS],
        picker=_picker(figures),
        arm_count=len(whole["arms"]),
        colours=COLOURS,
        dashes=DASHES,
        configs=config_rows(results, whole) if results else [],
        trials=trials[:MOST_TRIALS],
        states=Counter(trial["status"] for trial in trials),
        origin=results.origin if results else {},
        downloads={ending: data(write(whole)) for ending, write in TEXTS.items()},
        first=next(started, None),
    )
    return page.encode(errors="replace")


def _picker(figures: Figures) -> dict[str, Any] | None:
    """The curves in every form that the reader can choose. Variant 4 x axis + 2 x log_x + log_y is shown."""
    if not (curves := figures.curves):
        return None
    views: list[dict[str, Any]] = []
    left_out: list[str] = []
    options, size = figures.options, 0
    for view in figures.views():
        if (size > CURVE_BYTES or len(views) >= MOST_VIEWS) and view not in figures.asked_views:
            left_out += view if len(view) == 1 else ()
            continue
        has_log = options.is_log("y") or curves.suits_log(view)
        variants = []
        for x, log_x in itertools.product(curves.axes, (False, True)):
            plain = curves.chart(view, x, log_x)
            variants += [plain, curves.chart(view, x, log_x, log_y=True) if has_log else plain]
        html = inline.as_html(*variants)
        views.append({"label": name_of(view), "html": html, "dashes": dashes(view), "has_log": has_log})
        size += len(html)
    return {
        "views": views,
        "left_out": left_out,
        "axes": [(AXES[x], x == figures.x) for x in curves.axes],
        "logs": [(axis, options.is_log(axis)) for axis in "xy"],
        "legend": curves.legend(),
    }
