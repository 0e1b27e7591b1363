"""An evaluation's folder: its result, and a line for each prediction."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.folder import FORMAT, read_versioned
from jaxformer.checkpoints.manifest import code_version, library_versions
from jaxformer.checkpoints.saved_code import read_source
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.core.used_code import Choices, changed_files, choices_of
from jaxformer.core.user_inputs import UserInputs
from jaxformer.evaluation.former_results import template_fields
from jaxformer.evaluation.metrics import Row
from jaxformer.evaluation.scoring import Evaluation, Scored, choices_of_judges

RESULT, PREDICTIONS = "evaluation.json", "predictions.jsonl"
BEGUN = ".evaluation"  # Tells a write that was cut short from a folder of someone else's.
REMEDY = "Choose another --workdir."


def identity(evaluation: Evaluation, model: Any) -> dict[str, Any]:
    """Everything that decides a result. As for runs, an edit in a checkout of jaxformer counts, and an upgrade not."""
    code = code_version()["sha256"] if code_version()["checkout"] else None
    settings = evaluation.settings() | record.changed_fields(
        evaluation.config, ("data.unlabelled", "data.label_separators")
    )
    facts = {"model": model, "settings": settings, "code": code} | evaluation.hashes()
    facts |= {"template_fields": given} if (given := template_fields(evaluation)) else {}
    return json.loads(storage.to_json(facts))


def name_for(prefix: str, *facts: Any) -> str:
    return f"{prefix}-{record.digest(facts)[:8]}"


def fresh_name(
    named: Callable[[dict[str, Any]], Path], facts: dict[str, Any], evaluation: Evaluation, of_model: Choices
) -> str:
    """The name of the folder for an `identity`, which `named` turns into a path.

    A result that the same code made from another text of the user's files is found too. If the code had other inputs
    then, the name is another.
    """
    folder, inputs = named(facts), evaluation.config.user_inputs
    if evaluation.config.user_source and not folder.exists():
        prefix = folder.name.rpartition("-")[0]
        for other in sorted(each for each in storage.children(folder.parent) if each.name.startswith(prefix)):
            with contextlib.suppress(UserError):  # Someone else's folder, or a damaged one.
                if named(EvalFolder(other).as_stored(facts, evaluation, of_model)) == other:
                    folder = other
    return inputs.fresh_folder(folder, lambda each: [(EvalFolder(each).result() or {}).get("user_inputs")]).name


def _as_lines(rows: list[Row]) -> bytes:
    return "".join(storage.to_json(row, None) for row in rows).encode()


@dataclass(frozen=True)
class EvalFolder:
    path: Path

    def result(self) -> dict[str, Any] | None:
        result = read_versioned(self.path / RESULT)
        return result and result | {"workdir": str(self.path)}

    def rows(self) -> list[Row]:
        try:
            return [json.loads(line) for line in storage.read_bytes(self.path / PREDICTIONS).splitlines()]
        except (OSError, ValueError) as error:
            raise UserError(
                f"{self.path / PREDICTIONS} cannot be read ({error}). Evaluate into a new folder."
            ) from None

    def as_stored(self, facts: dict[str, Any], evaluation: Evaluation, of_model: Choices) -> dict[str, Any]:
        """An `identity` with this folder's hash of the user's files, if the code that runs is the same in both."""
        config, version = evaluation.config, ((self.result() or {}).get("identity") or facts)["source"]
        if version == facts["source"] or (saved := read_source(self.path / "source", version)) is None:
            return facts
        choices = choices_of(config) | choices_of_judges(config) | of_model
        return facts if changed_files(saved, config.user_source, choices) else facts | {"source": version}

    def answer(self, expected: dict[str, Any], inputs: UserInputs) -> dict[str, Any] | None:
        """The stored result, if there is one. A folder that holds anything else is refused."""
        stored = self.result()
        taken = [name for name in ("manifest.json", "sweep.json", PREDICTIONS, "source") if (self.path / name).exists()]
        if taken and not (self.path / BEGUN).exists():
            raise UserError(f"{self.path} holds a {taken[0]} but no evaluation. Choose another --workdir.")
        if not stored:
            return None
        changed = [key for key, value in expected.items() if stored["identity"].get(key) != value]
        if changed := [*changed, *inputs.changes(stored.get("user_inputs"))]:
            raise UserError(
                f"{self.path} holds an evaluation that differs in: {', '.join(changed)}. Choose another --workdir."
            )
        return stored

    def check_files(self, evaluation: Evaluation) -> None:
        """Refuses a folder in which the user has a file of a name that this task writes."""
        for name in evaluation.task.files([]):
            storage.Output(self.path / name, REMEDY, in_our_folder=True).check()

    def write(self, evaluation: Evaluation, scored: Scored, facts: dict[str, Any]) -> dict[str, Any]:
        """The result comes last, so a folder that has one is whole."""
        storage.make_folder(self.path, REMEDY)
        storage.write_atomically(self.path / BEGUN, b"")
        for name, text in evaluation.config.user_source:
            storage.make_folder((self.path / "source" / name).parent, REMEDY)
            storage.write_atomically(self.path / "source" / name, text.encode())
        for name, rows in evaluation.task.files(scored.rows).items():
            # A run that goes on scores again. These must match its result, and it must not fail over an edited one.
            storage.Output(self.path / name, REMEDY, in_our_folder=True, may_set_aside=True).write(_as_lines(rows))
        storage.write_atomically(self.path / PREDICTIONS, _as_lines(scored.rows))
        made = {
            "identity": facts,
            "imports": [Path(name).name for name in evaluation.config.imports],
            "rows": len(scored.rows),
        }
        made |= {"code": code_version(), "libraries": library_versions(evaluation.task.libraries)}
        if inputs := evaluation.config.user_inputs.record():
            made["user_inputs"] = inputs
        storage.write_json(self.path / RESULT, {"jaxformer_format": FORMAT} | scored.result | made)
        return self.result() or {}
