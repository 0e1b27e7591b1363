"""Which trials of a sweep with seeds="auto" are needed. Its plan has all up to the maximum, and the folders decide."""

import dataclasses
from collections import Counter
from collections.abc import Sequence

from jaxformer.sweeps.allocation import seeds_wanted
from jaxformer.sweeps.design import Design
from jaxformer.sweeps.outcomes import FINISHED, Arm, Results

NEEDED, IF_NEEDED, NOT_NEEDED = "needed", "if needed", "not needed"
SEQUENTIAL = 0  # Among a design's looks, one whose seeds were added in rounds.


def as_needed(results: Results) -> Results:
    """Without the trials that no round has asked for. The launcher and the report decide with the same code."""
    if not results.design.max_seeds:
        return results
    counts = zip(results.arms, seeds_wanted(results), strict=True)
    return dataclasses.replace(results, arms=[dataclasses.replace(arm, outcomes=arm.outcomes[:n]) for arm, n in counts])


def standings(results: Results) -> dict[int | None, tuple[int, bool]]:
    """By each arm's group: how many seeds it needs by now, and whether it may need more. `results` are `as_needed`."""
    is_through = [all(each.status in (*FINISHED, "skipped") for each in arm.outcomes) for arm in results.arms]
    furthest = max(len(arm.outcomes) for arm in results.arms)
    return {
        arm.group: (len(arm.outcomes), not (all(is_through) or (through and len(arm.outcomes) < furthest)))
        for arm, through in zip(results.arms, is_through, strict=True)
    }


def need_of(seed: int, count: int, is_open: bool) -> str:
    return NEEDED if seed < count else IF_NEEDED if is_open else NOT_NEEDED


def describe(results: Results) -> str:
    baseline, *variants = (len(arm.outcomes) for arm in results.arms)
    return (
        f"This round goes up to {baseline} seeds, of at most {results.design.max_seeds}."
        f" Undecided arms: {variants.count(baseline)} of {len(variants)}."
    )


def is_look(results: Results) -> bool:
    """Whether the sweep has run to its end, and has the seeds for a verdict. One that crashed in part gives some."""
    if any(arm.to_come for arm in results.arms):
        return False
    return sum(sum(each.status in FINISHED for each in arm.outcomes) > 1 for arm in results.arms) > 1


def joined_design(folders: Sequence[Results], joined: Sequence[Arm]) -> Design:
    """`joined` is what each arm of each folder has become. A finished sweep whose arms gain seeds was a look."""
    earlier, gained, homes = Counter[int](), [], iter(joined)
    for results in folders:
        earlier |= Counter(results.design.looks)
        grown = sum(len(next(homes).outcomes) > len(arm.outcomes) for arm in results.arms)
        if results.design.max_seeds:
            earlier[SEQUENTIAL] = 1
        elif grown > 1 and is_look(results):
            gained.append(len(results.arms[0].outcomes))
    looks, versions = (*earlier.elements(), *gained), sum(results.design.earlier_versions for results in folders)
    return dataclasses.replace(folders[0].design, max_seeds=None, looks=looks, earlier_versions=versions)
