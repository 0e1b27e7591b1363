"""Learning curves, from the trials' logs."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import matplotlib as mpl
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from jaxformer.checkpoints.folder import RunFolder
from jaxformer.checkpoints.metrics import Metrics, read_metrics, seconds_by_row
from jaxformer.reporting.drawing import STYLE, colour, with_legend
from jaxformer.sweeps.outcomes import Arm, Outcome
from jaxformer.sweeps.statistics import estimate

MOST_POINTS = 300
MOST_SEEDS = 50  # Of an arm.


@mpl.rc_context(STYLE)
def curves(arms: Mapping[str, Arm], metric: str) -> Figure:
    """Means over finished seeds with their intervals, and the other seeds dotted. `arms` are by label."""
    figure = with_legend(5.6, arms)
    logs = [[(o.status, _log(o)) for o in arm.started[:MOST_SEEDS]] for arm in arms.values()]
    held_out = f"eval/{metric.partition('/')[2]}"
    if not any(held_out in row for arm_logs in logs for _, rows in arm_logs for row in rows):
        held_out = "eval/loss"
    panels = [("step", "train/loss"), *((x, held_out) for x in ("step", "FLOPs", "seconds of steps"))]
    for axes, (x, y) in zip(figure.subplots(2, 2).flat, panels, strict=True):
        for index, arm_logs in enumerate(logs):
            _draw_arm(axes, arm_logs, x, y, colour(index))
        axes.set(xlabel=x, ylabel=y)
        if x == "FLOPs":
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        solid = [line.get_ydata() for line in axes.lines if line.get_linestyle() == "-" and len(line.get_ydata())]
        if solid:  # Neither a diverging seed nor a wide early interval may flatten the rest.
            low, high = min(map(min, solid)), max(map(max, solid))
            margin = 0.1 * (high - low) or 0.1
            axes.set_ylim(low - margin, high + margin)
    return figure


def _log(outcome: Outcome) -> list[Metrics]:
    manifest, rows = outcome.manifest, list(read_metrics(RunFolder(outcome.workdir).metrics))
    seconds = seconds_by_row(rows, manifest)
    return [
        row | {"FLOPs": row["step"] * manifest.flops_per_step, "seconds of steps": spent}
        for row, spent in zip(rows, seconds, strict=True)
    ]


def _draw_arm(axes: Any, logs: list[tuple[str, list[Metrics]]], x: str, y: str, tint: Any) -> None:
    by_step = defaultdict(list)
    for status, rows in logs:
        rows = [row for row in rows if row.get(y) is not None]
        if status == "done":
            for row in rows:
                by_step[row["step"]].append(row)
        elif rows:
            axes.plot(*([row[key] for row in _thinned(rows)] for key in (x, y)), ":", color=tint, linewidth=1)
    seeds = max(map(len, by_step.values()), default=0)
    steps = _thinned([rows for _, rows in sorted(by_step.items()) if len(rows) == seeds])
    places = [sum(row[x] for row in rows) / seeds for rows in steps]
    estimates = [estimate([row[y] for row in rows]) for rows in steps]
    marker = "o" if len(steps) < 12 else None
    axes.plot(places, [each.mean for each in estimates], "-", color=tint, marker=marker, markersize=3)
    bounds = np.array([each.interval or (each.mean, each.mean) for each in estimates]).reshape(-1, 2)
    if len(steps) == 1:  # A band would have no width.
        axes.vlines(places, *bounds.T, color=tint, alpha=0.4, linewidth=2)
    axes.fill_between(places, *bounds.T, color=tint, alpha=0.12, linewidth=0)


def _thinned(points: list[Any]) -> list[Any]:
    return points[:: -(len(points) // MOST_POINTS + 1)][::-1]  # From the end, so that the last point stays.
