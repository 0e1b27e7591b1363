"""A comparison as rows of text, for the terminal, the page and the exports. Each table's first row is its header."""

import math
from typing import Any

from jaxformer.reporting import classes, completions
from jaxformer.reporting.evaluation import bracketed
from jaxformer.sweeps.arms import describe_arm
from jaxformer.sweeps.statistics import POWER

TextTable = list[list[str]]
Summary = dict[str, Any]

UNRANKED = 12
OVER_SEEDS = "± gives a 95% t interval over seeds."
OVER_EXAMPLES = "Brackets give a 95% interval over examples."
SEQUENTIAL = (
    "Intervals are wider than plain 95% ones, so that they keep 95% over all the looks at the seeds (alpha spending)."
    " Those of differences, and the verdicts, are also corrected for the number of arms (Bonferroni)."
)
PRICE = (
    "What a trial's steps took, without any stages, as a mean over seeds. Trials that shared a device each count"
    " their share of its time. Memory is what the compiled step takes of one device."
)
FORGETTING = " Forgetting is how much worse than its base an arm does on retain.data."
EFFECTS = (
    "Each level against its field's first, averaged over the other fields. An interaction is how much one change's"
    " effect grows under the other. p is corrected across this table. Effects use the seeds that every arm has."
)
TUNING = "Candidates ran with seeds of their own, and were judged on validation data."
SCALING = (
    " = floor + scale x size^-exponent, with 95% intervals from the scatter of the arms around the curve. Where"
    " arms train one model for different times, the intervals also cover how the curve varies between seeds."
    " A law uses the seeds that all its arms have, if there are several."
)


def method(summary: Summary) -> str:
    design, unit = summary["design"], summary["unit"]
    direction = {True: "Higher", False: "Lower", None: "Neither way"}[design["more_is_better"]]
    parts = [f"{direction} is better."]
    of_seeds = "± gives a t interval over seeds." if design["sequential"] else OVER_SEEDS
    if len(summary["arms"]) == 1 and not summary["arms"][0]["ci95"]:
        return parts[0]
    if design["solved"] is not None:
        parts += ["Brackets give an exact 95% interval over seeds.", "Shares are compared by Fisher's exact test."]
    else:
        parts += [of_seeds if unit == "seed" else OVER_EXAMPLES]
        parts += [f"Differences are paired by {unit}."]
        if unit == "seed" and any(arm["delta_unit"] == "example" for arm in summary["arms"]):
            parts += [OVER_EXAMPLES]
    if design["reach"] is not None:
        parts += [
            "Where a seed never gets there, or the difference never varies, an exact rank test gives its interval,"
            " in brackets if it is uneven.",
            "The interval of a difference is widened on each side by the steps between two evaluations.",
        ]
    parts += [SEQUENTIAL if design["sequential"] else "Verdicts use Holm's correction across arms."]
    if versions := design["earlier_versions"]:
        parts += [f"The correction also counts earlier versions of the arms, which were tried and edited: {versions}."]
    if len({arm["n"] for arm in summary["arms"]}) > 1 and design["sequential"]:
        parts += ["A difference is over the seeds that both arms have."]
    if design["margin"]:
        parts += [f"Equivalent means a difference that is shown to be under {design['margin']:g}."]
    parts += [f"Arms are matched on {what} to within {gap:.1%}." for what, gap in summary.get("matched", {}).items()]
    return " ".join(parts)


def foremost(summary: Summary, most: int) -> list[int]:
    """The indices of the baseline and the best arms. If there are few arms, they keep their given order."""
    arms, sign = summary["arms"], -1 if summary["design"]["more_is_better"] else 1
    ranked = sorted(range(1, len(arms)), key=lambda i: math.inf if arms[i]["mean"] is None else sign * arms[i]["mean"])
    return [0, *(ranked if len(arms) > UNRANKED else sorted(ranked))[: most - 1]]


def narrowed(summary: Summary, most: int) -> tuple[Summary, str]:
    """The summary cut to its foremost arms, and a sentence that says so."""
    count, places = len(summary["arms"]), foremost(summary, most)
    if count <= UNRANKED:
        return summary, ""
    kept: Summary = {key: [summary[key][place] for place in places] for key in ("arms", "costs") if key in summary}
    labels = {arm["label"] for arm in kept["arms"]}
    for key in ("by_class", "completions"):
        kept[key] = [each for each in summary.get(key, ()) if each["label"] in labels]
    kept["benchmarks"] = [row for row in summary.get("benchmarks", ()) if row["untrained"] or row["label"] in labels]
    kept |= {key: summary[key][:most] for key in ("effects", "tuning") if key in summary}
    some = f"These are the baseline and the best {most - 1} of {count:,} arms. The Markdown has every table whole."
    return summary | kept, some if count > most else "Arms are ranked by their means."


def arm_rows(summary: Summary) -> TextTable:
    return [["arm", "n", summary["quantity"], "vs baseline", "verdict"]] + [
        [arm["label"], str(arm["n"]), _mean_cell(arm, summary["unit"]), _delta_cell(arm), arm["verdict"]]
        for arm in summary["arms"]
    ]


def _mean_cell(arm: dict[str, Any], unit: str) -> str:
    if arm.get("solved") is not None and arm["n"]:
        return f"{arm['solved']} of {arm['n']} [{arm['ci95'][0]:.2f}, {arm['ci95'][1]:.2f}]"
    if arm.get("reached") is not None and arm["n"]:
        if arm["mean"] is None:
            return f"{arm['reached']} of {arm['n']} reach it"
        return _steps(arm["mean"], arm["ci95"], "")
    return with_interval(arm["mean"], arm["ci95"], "", unit)


def _delta_cell(arm: dict[str, Any]) -> str:
    delta, interval = arm["delta"], arm["delta_ci95"]
    if delta is not None and arm.get("solved") is not None:
        return f"{delta:+.2f} [{interval[0]:+.2f}, {interval[1]:+.2f}]"
    if delta is not None and arm.get("reached") is not None:
        return _steps(delta, interval, "+")
    return with_interval(delta, interval, "+", arm["delta_unit"])


def _steps(value: float, interval: list[float] | None, sign: str) -> str:
    if interval and not _is_even(value, interval):
        return f"{value:{sign},.0f} [{interval[0]:+,.0f}, {interval[1]:+,.0f}]"
    return f"{value:{sign},.0f}" + (f" ± {math.ceil(interval[1] - value):,}" if interval else "")


def _is_even(value: float, interval: list[float]) -> bool:
    return math.isclose(interval[1] - value, value - interval[0], rel_tol=1e-3)


def note_of(arm: dict[str, Any]) -> str:
    needed = arm.get("seeds_needed")
    hint = needed and f"about {needed:,} seeds would decide a difference of this size {POWER:.0%} of the time"
    return "; ".join(filter(None, [arm["note"], hint]))


def adapts(summary: Summary) -> bool:
    arms = [arm for arm in summary["arms"] if arm.get("trainable_parameters") is not None]
    return any(arm["trainable_parameters"] < arm["parameters"] for arm in arms) or _forgets(summary)


def _trunks_note(summary: Summary) -> str:
    if not (spent := summary.get("spent")):
        return ""
    return (
        f" A branch counts its trunk's steps. With each trunk counted once, all trials took {spent['flops']:.3g} FLOPs."
    )


def _forgets(summary: Summary) -> bool:
    return any(arm.get("forgetting") is not None for arm in summary["arms"])


def price_rows(summary: Summary) -> TextTable:
    priced = zip(summary["arms"], summary.get("costs", ()), strict=False)
    arms = [arm | cost for arm, cost in priced if arm["trainable_parameters"] is not None]
    forgets = _forgets(summary)
    header = ["arm", "trained parameters", "tokens", "FLOPs", "seconds", "memory", *(["forgetting"] if forgets else [])]
    rows = [
        [
            arm["label"],
            f"{arm['trainable_parameters']:,}",
            f"{arm['tokens']:,.0f}" if arm["tokens"] else "-",
            f"{arm['flops']:.3g}" if arm["flops"] else "-",
            f"{arm['seconds']:,.1f}{' (shared)' if arm['shared'] else ''}" if arm["seconds"] else "-",
            f"{arm['memory_bytes'] / 2**20:,.1f} MiB" if arm["memory_bytes"] else "-",
            *([with_interval(arm["forgetting"], arm["forgetting_ci95"], "+", "seed")] if forgets else []),
        ]
        for arm in arms
    ]
    return [header, *rows] if rows else []


def effect_rows(summary: Summary) -> TextTable:
    rows = [
        [
            " x ".join(map(_change, effect["against"], effect["levels"])),
            with_interval(effect["delta"], effect["delta_ci95"], "+", "seed"),
            "-" if effect["p_holm"] is None else f"{effect['p_holm']:.2g}",
            "clear" if effect["clear"] else "inconclusive",
        ]
        for effect in summary.get("effects", ())
    ]
    return [["change", "effect", p_title(summary), "verdict"], *rows] if rows else []


def p_title(summary: Summary) -> str:
    return "p (corrected)" if summary["design"]["sequential"] else "p (Holm)"


def _change(first: dict[str, Any], level: dict[str, Any]) -> str:
    return ", ".join(f"{path}: {first.get(path, 'base')} to {level.get(path, 'base')}" for path in first | level)


def tuning_rows(summary: Summary) -> TextTable:
    rows = [
        [
            race["label"],
            "-" if race["chosen"] is None else describe_arm(race["chosen"]),
            f"{len(race['candidates']):,}",
            f"{sum(each['status'] in ('diverged', 'failed') for each in race['candidates']):,}",
            f"{race['steps']:,} of {race['steps_without_halving']:,}",
        ]
        for race in summary.get("tuning", ())
    ]
    return [["arm", "chosen", "candidates", "diverged or failed", "steps"], *rows] if rows else []


def scaling_rows(summary: Summary) -> TextTable:
    rows = [
        [
            law["label"],
            law["against"],
            bracketed(law["exponent"], law["exponent_ci95"]),
            f"{law['scale']:.4g}",
            bracketed(law["floor"], law["floor_ci95"]) if law["floor_ci95"] else "open",
        ]
        for law in summary.get("scaling", ())
    ]
    return [["arms", "size", "exponent", "scale", "floor"], *rows] if rows else []


def benchmark_rows(summary: Summary) -> TextTable:
    """Arms by benchmarks, each by its first metric."""
    rows = summary.get("benchmarks", ())
    columns = {name: next(iter(metrics)) for row in rows for name, metrics in row["benchmarks"].items()}
    several = sum(row["untrained"] for row in rows) > 1
    lines = [["arm", *(f"{name}/{metric}" for name, metric in columns.items())]] if rows else []
    for row in rows:
        label = row.get("label")
        if row["untrained"]:
            label = f"untrained: {describe_arm(row['overrides']) if several else row['model'] or 'random weights'}"
        cells = (row["benchmarks"].get(name, {}).get(metric) for name, metric in columns.items())
        lines.append([label, *(_benchmark_cell(cell) if cell else "-" for cell in cells)])
    return lines


def _benchmark_cell(cell: dict[str, Any]) -> str:
    lost = f" ({cell['n']} of {cell['of']} seeds)" if cell["n"] < cell["of"] else ""
    return with_interval(cell["mean"], cell["ci95"], "", cell["unit"]) + lost


def more_tables(summary: Summary) -> dict[str, tuple[TextTable, str]]:
    """Every non-empty table other than the arms', by title and with its note."""
    tables = {
        "Effects": (effect_rows(summary), EFFECTS),
        "Classes": classes.arm_rows(summary["by_class"]) if summary.get("by_class") else ([], ""),
        "Completions": (completions.rows(summary.get("completions", [])), completions.NOTE),
        "Tuning": (tuning_rows(summary), TUNING),
        "Scaling": (scaling_rows(summary), f"The final {summary['metric']}{SCALING}"),
        "Benchmarks": (benchmark_rows(summary), f"{OVER_SEEDS} {OVER_EXAMPLES}"),
        "Cost": (price_rows(summary), PRICE + FORGETTING * _forgets(summary) + _trunks_note(summary)),
    }
    return {title: table for title, table in tables.items() if table[0]}


def with_interval(value: float | None, interval: list[float] | None, sign: str, unit: str) -> str:
    if unit != "seed" or (value is not None and interval and not _is_even(value, interval)):
        return bracketed(value, interval)
    if value is None:
        return "-"
    if interval is None:
        return f"{value:{sign}.4f}" if abs(value) >= 1e-3 or not value else f"{value:{sign}.1e}"
    half = (interval[1] - interval[0]) / 2
    places = max(4, 1 - math.floor(math.log10(half)))  # A narrow interval never prints as zero.
    return f"{value:{sign}.{places}f} ± {half:.{places}f}"
