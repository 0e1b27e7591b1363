"""Whether two results of a task are on one scale. Sweeps and paired comparisons both ask here."""

from collections.abc import Sequence
from typing import Any

Scale = dict[str, Any]  # What `Evaluation.scale` gives.


def obstacle(metric: str, scales: Sequence[Scale | None]) -> str:
    """What differs that changes the meaning of the task's metric, if anything does."""
    known = [scale for scale in scales if scale]
    if len(known) < len(scales):
        return "task"
    names = dict.fromkeys(name for scale in known for name in scale["fixed"])
    if differing := [name for name in names if len({repr(scale["fixed"].get(name)) for scale in known}) > 1]:
        return differing[0]
    if len({repr(scale.get("meanings", {}).get(metric)) for scale in known}) > 1:
        return "reward"
    return "tokenizer" if metric in known[0]["per_token"] and len({s["tokenizer"] for s in known}) > 1 else ""
