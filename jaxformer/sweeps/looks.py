"""A folder's earlier looks: the sweeps that finished in it with other seeds, whose verdicts its user has seen.

A look is recorded by the launch that replaces its sweep.json, in the same write. So no kill can lose one, and a folder
of an older format needs nothing more.
"""

import json
from collections import defaultdict
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.sweeps.results import results_of
from jaxformer.sweeps.rounds import SEQUENTIAL, is_look

Index = dict[str, Any]


def with_looks(index: Index, stored: Index | None, folder: Path) -> Index:
    """`index` as it takes the place of the `stored` one. Its design counts the looks that bear on its verdicts."""
    index = with_earlier_versions(index, (stored or {}).get("design", {}).get("earlier_versions", 0))
    looks = (stored or {}).get("looks", [])
    if stored and stored != _with(index, looks) and _gave_verdicts(stored, folder):
        seeds = _seeds_of(stored)
        # With the same seeds, added arms belong to the same look.
        arms = {key for look in looks if look["seeds"] == seeds for key in look["arms"]}.union(*_arms_of(stored))
        looks = [look for look in looks if look["seeds"] != seeds] + [{"seeds": seeds, "arms": sorted(arms)}]
    return _with(index, looks)


def with_earlier_versions(index: Index, count: int) -> Index:
    return index | {"design": index["design"] | {"earlier_versions": count}}


def _gave_verdicts(index: Index, folder: Path) -> bool:
    try:
        return is_look(results_of(folder, index))
    except UserError:  # Its report is refused too, which must not keep a corrected sweep out of the folder.
        return False


def _with(index: Index, looks: list[dict[str, Any]]) -> Index:
    index = json.loads(storage.to_json(index, None))
    seeds = _seeds_of(index)
    arm_of = {key: number for number, keys in enumerate(_arms_of(index)) for key in keys}
    counts = [
        SEQUENTIAL if look["seeds"] == "auto" else len(look["seeds"])
        for look in looks
        # A look at only one of today's arms, such as the baseline, made none of today's comparisons.
        if look["seeds"] != seeds and len({arm_of[key] for key in look["arms"] if key in arm_of}) > 1
    ]
    return index | {"looks": looks, "design": index["design"] | {"looks": counts}}


def _seeds_of(index: Index) -> list[int] | str:
    """A sequential test holds however far it goes, so another maximum is no other look."""
    if index.get("design", {}).get("max_seeds"):
        return "auto"
    return sorted({trial["seed"] for trial in index["trials"] if not trial["tunes"]})


def _arms_of(index: Index) -> list[set[str]]:
    """Keys to know each arm again, by any candidate. Overrides outlast other seeds, and a first trial an added axis."""
    firsts = {trial["arm"]: trial["name"] for trial in index["trials"][::-1] if not trial["tunes"]}
    keys = defaultdict[int, set[str]](set)
    for number, name in firsts.items():
        arm = index["arms"][number]
        keys[arm["group"]] |= {record.digest(arm["overrides"])[:12], name}
    return list(keys.values())
