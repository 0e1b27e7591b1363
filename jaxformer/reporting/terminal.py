"""A comparison, and a dry run's trials, in a terminal. Cells are Text, so that a user's brackets are no markup."""

import datetime
from collections.abc import Iterator
from typing import Any

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from jaxformer.reporting import table
from jaxformer.sweeps.arms import describe_arm

MOST_ROWS = 40
_COLOURS = {"better": "bold green", "worse": "bold red", "baseline": "dim"}


def comparison(whole: table.Summary) -> Group:
    summary, left_out = table.narrowed(whole, MOST_ROWS)
    header, *rows = table.arm_rows(summary)
    arms = _table()
    for index, name in enumerate(header):
        arms.add_column(Text(name), justify="right" if 0 < index < 4 else "left", no_wrap=index > 0, overflow="fold")
    for *cells, verdict in rows:
        arms.add_row(*map(Text, cells), Text(verdict, _COLOURS.get(verdict, "")))
    parts: list[Any] = [Text(summary["question"], "bold"), arms] if summary["question"] else [arms]
    parts += [Text(f"{arm['label']}: {arm['note']}.") for arm in summary["arms"] if arm["note"]]
    parts += [Text(f"{table.method(summary)} {left_out}".strip(), "dim")]
    for title, ((header, *rows), note) in table.more_tables(summary).items():
        if title != "Cost" or table.adapts(summary):
            more = _table()
            for name in header:
                more.add_column(Text(name), overflow="fold")
            for row in rows:
                more.add_row(*map(Text, row))
            parts += [more, Text(note, "dim")]
    parts += [Text(f"Warning: {warning}", "yellow") for warning in summary["warnings"][:MOST_ROWS]]
    return Group(*parts, Text(summary["answer"], "bold"))


def _table() -> Table:
    return Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)


def dry_run(result: dict[str, Any]) -> Iterator[str]:
    yield f"{'trial':>5}  {'status':<12}  {'seed':>5}  {'parameters':>14}  {'FLOPs':>8}  {'time':>8}  arm"
    for run in (*result["stages"], *result["trials"], *result["added"]):
        role = f"stage {run['stage']} of " if "stage" in run else "tuning " if run["tunes"] else ""
        start = f", from step {run['from_step']}" if run["from_step"] else ""
        yield (
            f"{run.get('trial', '-'):>5}  {run['status']:<12}  {run['seed']:>5}  {run['parameters']:>14,}"
            f"  {run['flops']:>8.2g}  {_time(run['estimated_seconds']):>8}  {role}{trial_label(run)}{start}"
        )
    for arm in result["tuning"][:MOST_ROWS]:
        for path, values in arm["values"].items():
            below, above = arm["beyond"].get(path, ((), ()))
            reach = " or ".join(f"{way} to {ends[-1]}" for way, ends in (("down", below), ("up", above)) if ends)
            wider = f" If the best is at an edge, the range widens {reach} at most." if reach else ""
            yield f"{arm['label']}: {path} is tuned over {', '.join(map(str, values))}.{wider}"
    yield f"All {len(result['trials']):,} trials are valid. None was run, so none was checked for leaks."
    for bound in ("most",) if result["least"] == result["most"] else ("least", "most"):
        left = result[bound]
        yield (
            f"What is left takes at {bound} {left['flops']:.2g} FLOPs in {left['runs']:,} runs, or very roughly"
            f" {_time(left['estimated_seconds'])} on this machine, without compiling."
        )
    yield f"Its folder is {result['workdir']}."


def trial_label(trial: dict[str, Any]) -> str:
    return (f"{trial['name']}: " if trial["name"] else "") + describe_arm(trial["overrides"])


def _time(seconds: float) -> str:
    return str(datetime.timedelta(seconds=max(round(seconds), 1)))
