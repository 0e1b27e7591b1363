"""The files of a run folder."""

import functools
import itertools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints import migration
from jaxformer.checkpoints.manifest import Manifest
from jaxformer.checkpoints.result import RunResult
from jaxformer.checkpoints.saved_code import SavedCode, read_source
from jaxformer.core import record
from jaxformer.core.errors import UserError
from jaxformer.core.used_code import OF_OTHER_ARMS, Choices, Source, changed_files
from jaxformer.core.validate import Flat, flatten
from jaxformer.parallel import hosts

Sources = Iterable[tuple[str, str]]  # The user's Python files, as (name, text).

FORMAT = 3
OUR_NAMES = (
    "manifest.json",
    "config.json",
    "result.json",
    "cost.json",
    "pauses.json",
    "metrics.jsonl",
    "tokenizer.model",
    "checkpoints",
    "source",
    "bases.json",
    "tensorboard",
    "evaluations",
    "rollouts",
)


def read_versioned(path: Path) -> dict[str, Any] | None:
    """A manifest.json, a sweep.json or an evaluation.json, if there is one."""
    content = storage.read_json(path)
    if content is None:
        return None
    if not isinstance(content.get("jaxformer_format"), int):
        raise UserError(f"{path} was not written by jaxformer. Use another folder.")
    check_format(path, content["jaxformer_format"])
    return migration.upgraded(path.name, content)


def check_format(path: Path, number: int) -> None:
    if number > FORMAT:
        raise UserError(f"{path} has format {number}, and this jaxformer reads up to {FORMAT}. Upgrade it.")


def is_set_aside(folder: Path) -> bool:
    return bool(re.search(r"\.old\d+$", folder.name))


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def samples(self) -> Path:
        """An online run's saved completions, in a file of JSON lines for each step."""
        return self.path / "rollouts"

    def manifest(self) -> Manifest | None:
        return self._parsed(read_versioned(self.path / "manifest.json"))

    def shared_manifest(self) -> Manifest | None:
        """The manifest, the same on every host. All hosts call this, and only the first reads the file."""
        return self._parsed(hosts.run_on_main(read_versioned, self.path / "manifest.json"))

    def required_manifest(self) -> Manifest:
        if (manifest := self.manifest()) is None:
            raise UserError(f"{self.path} is no run folder.")
        return manifest

    def _parsed(self, content: dict[str, Any] | None) -> Manifest | None:
        try:
            return None if content is None else Manifest.from_json(content)
        except TypeError as error:
            raise UserError(f"{self.path / 'manifest.json'} is damaged ({error}). Restore it.") from None

    def config(self) -> Flat | None:
        tree = storage.read_json(self.path / "config.json")
        fields = None if tree is None else migration.upgraded_fields(flatten(tree))
        if fields and "model.matmul_precision" not in fields and (manifest := self.manifest()):
            fields["model.matmul_precision"] = manifest.actual_precision["matmul_precision"]
        return fields

    def result(self) -> RunResult | None:
        result = storage.read_json(self.path / "result.json")
        if result is not None and not {"status", "metrics"} <= result.keys():
            raise UserError(
                f"{self.path / 'result.json'} is damaged. Delete it, and run the command that made it again."
            )
        if result is None:
            return None
        return RunResult.from_json(result | {"metrics": self.metric_renamer()(result["metrics"])})

    def metric_renamer(self) -> Callable[[dict[str, Any]], dict[str, Any]]:
        """Gives stored metrics today's names. It reads the manifest at most once."""
        manifest = functools.cache(lambda: read_versioned(self.path / "manifest.json"))
        return functools.partial(migration.upgraded_metrics, manifest=manifest)

    def cost(self) -> dict[str, Any] | None:
        return storage.read_json(self.path / "cost.json")

    def pauses(self) -> dict[str, dict[str, Any]]:
        """Held-out metrics by the step at which the run was paused. The log stays as an unbroken run's."""
        stored, renamed = storage.read_json(self.path / "pauses.json") or {}, self.metric_renamer()
        return {step: renamed(metrics) for step, metrics in stored.items()}

    def add_pause(self, step: int, metrics: dict[str, Any]) -> None:
        storage.write_json(self.path / "pauses.json", self.pauses() | {str(step): metrics})

    def tokenizer_model(self) -> bytes:
        return storage.read_bytes(self.path / "tokenizer.model")

    def saved_code(self) -> SavedCode:
        names = [Path(name).name for name in (self.config() or {}).get("imports", ())]
        return SavedCode(self.path, self._source(self.required_manifest()), names)

    def _source(self, manifest: Manifest) -> Path:
        # A run that went on after an edit keeps every version, since each made a part of it.
        version = manifest.hashes["source"]
        return self.path / "source" / ("" if version == manifest.first_source else version[:12])

    def source(self, manifest: Manifest) -> Source | None:
        return read_source(self._source(manifest), manifest.hashes["source"])

    def edited_since(self, manifest: Manifest, source: Source, choices: Choices) -> list[str]:
        """The user's files in which code that these choices use differs from the run's copy."""
        if manifest.choices is None:  # It has no record of them.
            source = tuple(each for each in source if each[0] != OF_OTHER_ARMS)
        if manifest.hashes["source"] == record.digest(source):
            return []
        if (saved := self.source(manifest)) is None:
            return [name for name, _ in source] or ["source/"]
        return changed_files(saved, source, choices)

    def holds_run(self) -> bool:
        """False if a run may start here. A folder whose files a run would overwrite is refused."""
        if (self.path / "sweep.json").exists():
            raise UserError(f"{self.path} belongs to a sweep. Choose another --workdir.")
        if (self.path / "evaluation.json").exists():
            raise UserError(f"{self.path} belongs to an evaluation. Choose another --workdir.")
        if self.manifest() is not None:
            # The manifest is written first and the config last, so a creation that was cut short has no config.
            if self.config() is None and self.metrics.exists():
                raise UserError(f"{self.path} has lost its config.json. Restore it, or choose another --workdir.")
            return self.config() is not None
        if taken := [name for name in OUR_NAMES if (self.path / name).exists()]:
            raise UserError(f"{self.path} holds a {taken[0]} but no run's manifest.json. Choose another --workdir.")
        return False

    def write(self, fields: Flat, manifest: Manifest, sources: Sources, tokenizer_model: bytes) -> None:
        """Records a run that is about to take steps."""
        (self.path / "result.json").unlink(missing_ok=True)
        self.write_manifest(manifest)
        storage.write_atomically(self.path / "tokenizer.model", tokenizer_model)
        source = self._source(manifest)
        for name, text in sources:
            storage.make_folder((source / name).parent, "Choose another --workdir.")
            storage.write_atomically(source / name, text.encode())
        storage.write_json(self.path / "config.json", record.nest(fields))

    def write_manifest(self, manifest: Manifest) -> None:
        storage.write_json(self.path / "manifest.json", {"jaxformer_format": FORMAT} | manifest.to_json())

    def write_result(self, result: RunResult) -> None:
        storage.write_json(self.path / "result.json", result.to_json())

    def set_aside(self, whole: bool = True) -> Path:
        """Moves the folder, or only the run's own files, to a folder beside this one, and returns that."""
        home = storage.absolute(self.path)
        names = (home.parent / f"{home.name}.old{number}" for number in itertools.count(1))
        kept = next(name for name in names if not name.exists())
        if whole and Path.cwd().is_relative_to(home):
            raise UserError(f"--on_change=rerun moves {home} aside, so run the command from outside it.")
        # While these two are left, a move that was cut short still shows a stale run, and is asked for again.
        storage.move(home, kept, last=("config.json", "manifest.json"), only=() if whole else OUR_NAMES)
        return kept
