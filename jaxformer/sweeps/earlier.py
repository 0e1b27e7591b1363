"""The trials that a sweep has set aside, as arms of their own: one for each earlier version of an arm."""

import dataclasses
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.folder import is_set_aside, read_versioned
from jaxformer.core.user_inputs import hashes_in
from jaxformer.sweeps.arms import labels
from jaxformer.sweeps.outcomes import FINISHED, Arm, Outcome, Results
from jaxformer.sweeps.results import INDEX, read_sweep
from jaxformer.sweeps.versions import same_inputs


def with_earlier(results: Results, folders: Sequence[Path]) -> Results:
    """They come after the present arms, and are compared with the present baseline."""
    indexes = {storage.absolute(folder): (folder, read_versioned(folder / INDEX)) for folder in folders}
    sweeps = [(folder, index, read_sweep(folder, index).arms) for folder, index in indexes.values() if index]
    arms = [arm for sweep in sweeps for arm in _earlier_arms(*sweep)]
    if not arms:
        return dataclasses.replace(results, warnings=[*results.warnings, "No arm has an earlier result."])
    origin = results.origin and results.origin | {"command": f"{results.origin['command']} --earlier"}
    baseline, *variants = results.arms
    if results.design.max_seeds:
        baseline = _with_seeds_of(arms, baseline, sweeps[0][2])
    return dataclasses.replace(results, arms=[baseline, *variants, *arms], origin=origin)


def count_earlier(folder: Path, index: dict[str, Any]) -> int:
    """The earlier versions that had the seeds for a verdict."""
    if not any(map(is_set_aside, storage.children(folder))):
        return 0
    return sum(len(arm.outcomes) > 1 for arm in _earlier_arms(folder, index, read_sweep(folder, index).arms))


def _with_seeds_of(earlier: list[Arm], baseline: Arm, planned: list[Arm]) -> Arm:
    """Today's arms may be decided in fewer rounds than an earlier version, for which the baseline ran more seeds."""
    count, first = len(baseline.outcomes), baseline.outcomes[0].workdir
    every = next((arm.outcomes for arm in planned if arm.outcomes[0].workdir == first), [])
    most = max(outcome.seed for arm in earlier for outcome in arm.outcomes) + 1
    more = itertools.takewhile(lambda outcome: outcome.status in FINISHED, every[count:most])
    return dataclasses.replace(baseline, outcomes=[*baseline.outcomes, *more])


def _earlier_arms(folder: Path, index: dict[str, Any], present: list[Arm]) -> list[Arm]:
    numbers = defaultdict(list)
    for child in filter(is_set_aside, storage.children(folder)):
        name, _, number = child.name.rpartition(".old")
        numbers[name].append(int(number))
    aside = [
        entry | {"name": f"{entry['name']}.old{number}", "stale": None}
        for entry in index["trials"]
        if not entry["tunes"]
        for number in sorted(numbers[entry["name"]])
    ]
    earlier = read_sweep(folder, index | {"trials": aside}).arms
    called = labels([arm.overrides for arm in present], [arm.name for arm in present])
    found, counts = [], Counter[int | None]()
    for now, then, label in zip(present, earlier, called, strict=True):
        finished = [each for each in then.started if each.status in FINISHED]
        versions = [now.started[:1]] if now.started else []  # An edit may have been undone.
        for outcome in finished:
            same = (each for each in versions if all(_same_version(outcome, other) for other in each))
            if (version := next(same, None)) is None:
                versions.append(version := [])
            version.append(outcome)
        for version in versions[bool(now.started) :]:
            by_seed = {outcome.seed: outcome for outcome in version}
            counts[now.group] += 1
            name = f"{label} (earlier version {counts[now.group]})"
            found.append(Arm(now.overrides, list(by_seed.values()), name, is_earlier=True))
    return found


def _same_version(first: Outcome, second: Outcome) -> bool:
    def facts(outcome: Outcome) -> list[Any]:
        has_stage = str(outcome.config["model.pretrained"]).startswith("../")  # Each seed has its own, of one code.
        models = outcome.manifest.pretrained.items()
        origin = outcome.manifest.started_from
        weights = {role: each.get("code") if has_stage else each for role, each in models}
        return [weights, origin and origin.lineage, outcome.manifest.code]

    # A trial records the files that any before it has read, so only those that both have can tell them apart.
    read, other = (hashes_in(each.manifest.user_inputs) for each in (first, second))
    return facts(first) == facts(second) and read | other == other | read and same_inputs(first, second)
