"""What a PEFT adapter makes of a table with a row for each token or position, be it an embedding or a readout."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.layers.projection import Projection
from jaxformer.pretrained.hf.names import HfTensor
from jaxformer.pretrained.hf.peft_files import MERGE, PeftFiles

ENDINGS = ("weight", "lora_embedding_A", "lora_embedding_B", "lora_magnitude_vector", "trainable_tokens_delta")


class AdaptedTable(NamedTuple):
    """The strings are keys in the adapter's file. With none of them, it is the base's table."""

    saved: str | None = None  # It takes the place of the base's.
    update: tuple[str, ...] = ()  # A, B, and under DoRA the magnitudes.
    new_rows: str | None = None
    indices: tuple[int, ...] = ()  # Of the new rows. Despite their name in peft, they are no differences.
    skipped: int = 0  # Stored rows that come before ours.

    @classmethod
    def of(cls, files: PeftFiles, module: str, is_embedding: bool, skipped: int = 0) -> "AdaptedTable":
        saved, a, b, magnitude, rows = (f"{module}.{ending}" for ending in ENDINGS)
        names = [a, b] if a in files.keys or b in files.keys else []
        if names and files.settings.get("use_dora"):
            names.append(magnitude)
            if skipped:
                raise UserError(f"{files.spec} has DoRA on {module}, whose first rows jaxformer leaves out. {MERGE}")
        indices = files.token_indices(module, is_embedding)
        new_rows = files.needed(rows) if indices and is_embedding else files.keys.get(rows) if indices else None
        return cls(files.keys.get(saved), tuple(map(files.needed, names)), new_rows, indices, skipped)

    @property
    def changes(self) -> bool:
        return bool(self.saved or self.update or self.indices)

    def rows(self, files: PeftFiles) -> int | None:
        """How many it has, if the file shows that."""
        shapes = files.stored.shapes
        return shapes[self.saved][0] if self.saved else shapes[self.update[0]][1] if self.update else None

    def equals(self, other: "AdaptedTable", files: PeftFiles) -> bool:
        alike = files.stored.equal(self.saved, other.saved) if self.saved and other.saved else self.saved == other.saved
        return alike and self[1:] == other[1:]

    def check(self, files: PeftFiles, module: str, shape: tuple[int, ...], of_base: tuple[int, ...]) -> None:
        """`shape` is the one that the adapted model needs. Both have the rows first."""
        (rows, width), shapes = shape, files.stored.shapes
        expected: dict[str | None, tuple[int, ...]] = {
            self.saved: (rows + self.skipped, width),
            self.new_rows: (len(self.indices), width),
        }
        if self.update:
            rank = shapes[self.update[0]][0]
            expected |= zip(self.update, [(rank, rows + self.skipped), (width, rank), (width,)], strict=False)
        for key, needed in expected.items():
            if key and shapes[key] != needed:
                raise UserError(f"{files.spec} is for another base: its {key} is {shapes[key]}, not {needed}.")
        if self.indices and not (self.new_rows and self.skipped <= min(self.indices) <= max(self.indices) < rows):
            raise UserError(f"The trainable_token_indices of {files.spec} do not fit its rows of {module}.")
        if not self.saved and (lacking := set(range(of_base[0], rows)) - set(self.indices)):
            raise UserError(
                f"{files.spec} has {rows} tokens and its base {of_base[0]}, and neither has row {min(lacking)} of"
                f" {module}. Save the adapter with that module in modules_to_save, or merge it in peft."
            )

    def read(self, files: PeftFiles, rows: int, of_base: Callable[[], np.ndarray]) -> np.ndarray:
        """Any update is merged, in float32: only a `Linear` applies one itself."""
        table = files.array(self.saved, HfTensor((), skipped=self.skipped)) if self.saved else of_base()[:rows]
        table = np.pad(table, [(0, rows - len(table)), (0, 0)])
        if self.update:
            a, b, *magnitude = (files.array(key).T for key in self.update)
            table = np.array(Projection(table, a[self.skipped :], b, files.scale(self.update[0]), *magnitude).merged())  # type: ignore[arg-type]
        if self.new_rows:
            table[np.subtract(self.indices, self.skipped)] = files.array(self.new_rows)
        return table


def tied_tables(files: PeftFiles, embedding: str, readout: str) -> tuple[AdaptedTable, AdaptedTable]:
    """On a tied base, peft loads a saved table into the one that both share. A copy or an update is of one side."""

    def shared(module: str) -> str | None:
        key = files.keys.get(name := f"{module}.weight")
        return files.originals.get(name) if key and files.is_replaced(key) else key

    first, last = AdaptedTable.of(files, embedding, True), AdaptedTable.of(files, readout, False)
    if first.indices and last.indices in ((), first.indices):
        if files.is_replaced(f"{readout}.weight"):
            raise UserError(f"{files.spec} has {readout} in modules_to_save and trainable tokens tied to it. {MERGE}")
        last = last._replace(new_rows=first.new_rows, indices=first.indices)
    return first._replace(saved=first.saved or shared(readout)), last._replace(saved=last.saved or shared(embedding))
