"""A file's rows with all their columns, and what the model reads of each."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.data import files
from jaxformer.data.config import DataConfig
from jaxformer.data.formats import FORMATS, disguised_format
from jaxformer.data.media_folders import ENDINGS
from jaxformer.data.readers import RECORD_READERS
from jaxformer.data.records import Keyed, Reading, Record, Role, document_of, find, texts_of
from jaxformer.data.textfile import Placed, format_of, head_of, lines_of, open_text
from jaxformer.data.whole_rows import WholeRows

WINDOW_CHARACTERS = 2**23  # So that a window of long documents takes no more memory than one of sentences.


class InputRow(NamedTuple):
    place: str
    cells: Mapping[str, Any]  # As the file has them.
    fields: Record | None  # By role. None if it has nothing for the model to read.


@dataclass(frozen=True)
class InputFile:
    path: Path
    reading: Reading
    format: str

    @classmethod
    def of(cls, path: Path, data: DataConfig, roles: Sequence[Role]) -> "InputFile":
        reading = WholeRows.of(data, "predict", tuple(roles), ())
        reading = replace(reading, scored=True, folder=reading.folder or str(path.parent))
        if not path.is_dir():
            return cls(path, reading, _format_of(path, reading))
        if not reading.medium:
            raise UserError(f"{path} is a folder, and this model reads text. Name one file.")
        return cls(path, replace(reading, folder=None), "folder")

    def rows(self) -> Iterator[InputRow]:
        for place, cells in self._records():
            try:
                yield InputRow(f"{self.path}, {place}", cells, self._fields(cells))
            except UserError as error:
                raise UserError(f"{self.path}, {place}: {error}") from None

    def windows(self, size: int) -> Iterator[list[InputRow]]:
        """Rows in order. Only one window is in memory at a time, and within it they are batched by length."""
        window, characters = list[InputRow](), 0
        for row in self.rows():
            window.append(row)
            characters += sum(len(str(value)) for value in row.cells.values())
            if len(window) == size or characters > WINDOW_CHARACTERS:
                yield window
                window, characters = [], 0
        if window:
            yield window

    def columns_read(self, names: Sequence[str]) -> dict[str, str]:
        """The column that fills each role."""
        return {role.name: name for role in self.reading.roles if (name := find(role._replace(required=False), names))}

    def _records(self) -> Placed:
        if self.format == "folder" and (role := self.reading.medium):
            found = (file for file in files.expand(str(self.path)) if file.suffix.lower() in ENDINGS[role.name])
            yield from ((file.name, {role.usual[0]: str(file)}) for file in found)
        elif self.format == "text":
            name = _role_of_lines(self.reading).usual[0]
            with open_text(self.path, self.reading.encoding) as text:
                for number, line in enumerate(lines_of(text, self.path), 1):
                    yield f"line {number}", {name: line.removesuffix("\n")}
        else:
            yield from RECORD_READERS[self.format](self.path, self.reading)

    def _fields(self, cells: Any) -> Record | None:
        reading = self.reading
        if reading.medium and isinstance(cells, Mapping):
            name = find(reading.medium._replace(required=False), cells)
            if name and not cells[name]:
                return None
        if not isinstance(document := document_of(cells, reading), Keyed):
            return None
        fields = document.record
        has_file = reading.medium and reading.medium.name in fields
        shown = [fields.get(role.name) for role in reading.roles if role.holds == "any"]  # By a template.
        texts = [*texts_of(fields, reading.roles), *(str(value) for value in shown if value is not None)]
        return fields if has_file or "".join(texts).strip() else None


def _role_of_lines(reading: Reading) -> Role:
    """A tagger takes a line as a text, which it splits into words itself."""
    first = reading.roles[0]
    return reading.roles[1] if first.holds == "words" and reading.roles[1:] else first


def _format_of(path: Path, reading: Reading) -> str:
    """As in training, but that a text file with no tab in its first line has a text on each line."""
    if reading.format != "auto":
        return reading.format
    if known := FORMATS.get(format_of(path)) or disguised_format(path, reading):
        return known
    needs_columns = reading.columns or sum(role.required for role in reading.roles) > 1
    return "tsv" if needs_columns or b"\t" in head_of(path).partition(b"\n")[0] else "text"


def checked_path(name: Any) -> Path:
    path = storage.path(name)
    if not (path.is_file() or path.is_dir()):
        problem = "is a pipe or a device, and it must be read twice" if path.exists() else "does not exist"
        raise UserError(f"{path} {problem}. Name a file of rows, or a folder of images or clips.")
    return path
