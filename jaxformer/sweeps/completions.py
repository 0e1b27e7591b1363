"""What online runs' folders say of the completions that they sampled."""

import itertools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxformer.checkpoints.folder import RunFolder
from jaxformer.sweeps.outcomes import Results
from jaxformer.training.rollouts import TIED_STEPS

GROUPS = 3  # Of each arm.


def latest(workdir: Path) -> list[dict[str, Any]]:
    """The best and the worst completion of a few groups, from the last step that saved any. Ties come last."""
    folder = RunFolder(workdir).samples
    files = [file for file in folder.iterdir() if file.stem.isdecimal()] if folder.is_dir() else []
    lines = max(files, key=lambda file: int(file.stem)).read_bytes().splitlines() if files else []
    groups = [
        sorted(rows, key=lambda row: -row["reward"])
        for _, rows in itertools.groupby(map(json.loads, lines), key=lambda row: row["group"])
    ]
    groups.sort(key=lambda rows: rows[0]["reward"] == rows[-1]["reward"])
    return [row for rows in groups[:GROUPS] for row in (rows[0], rows[-1])]


def of_arms(results: Results, called: Sequence[str]) -> tuple[list[dict[str, Any]], list[str]]:
    """For each arm, those of its first finished seed. The warnings name each arm of which a seed had only ties."""
    entries, warnings = [], []
    for label, arm in zip(called, results.arms, strict=True):
        done = [each for each in arm.started if each.status == "done" and TIED_STEPS in each.result.metrics]
        entries += [{"label": label, "seed": each.seed} | row for each in done[:1] for row in latest(each.workdir)]
        if tied := sum(each.result.metrics[TIED_STEPS] == each.result.step for each in done):
            warnings.append(
                f"{label}: in {tied} of {len(done)} seeds every group tied in every step, so the reward taught nothing."
            )
    return entries, warnings
