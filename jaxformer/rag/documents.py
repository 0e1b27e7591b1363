"""From a file to its documents, and from each to passages."""

import dataclasses
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxformer.core.errors import UserError
from jaxformer.data.json_files import read_json
from jaxformer.data.records import Reading, Role, document_of
from jaxformer.data.textfile import format_of, open_bytes, open_text, without_nul
from jaxformer.rag import excel, grids, holding, markup, pdf, word
from jaxformer.rag.config import ChunkConfig, RagSettings
from jaxformer.rag.marks import GROUPS_LINE, UNREADABLE, Mark
from jaxformer.rag.markup import Outline, Sentence, Unreadable
from jaxformer.rag.metadata import Metadata, Pairs, key_of, metadata_of, sorted_properties, yaml_pairs
from jaxformer.rag.sources import MAX_BYTES, DocumentFile, is_too_large

MAX_TEXT = 2**23
_OF_TEXT = {".md": markup.of_markdown, ".markdown": markup.of_markdown, ".txt": markup.of_text}
_OF_TEXT |= {".html": markup.of_html, ".htm": markup.of_html, ".csv": grids.of_csv, ".tsv": grids.of_csv}
_OF_BYTES = {".pdf": pdf.of_pdf, ".docx": word.of_word, ".xlsx": excel.of_excel, ".xlsm": excel.of_excel}
_RECORD = Reading((Role("id", ("_id", "id"), "label"), Role("text", ("text",), "any")), scored=True)


class Passage(NamedTuple):
    section: str
    page: int | None
    sentences: list[Sentence]

    @property
    def text(self) -> str:
        return " ".join(each.text for each in self.sentences)


def heading_of(title: str, passage: Passage, settings: ChunkConfig) -> str:
    """What models read before a passage's text."""
    heading = " > ".join(filter(None, (title, "" if passage.page else passage.section)))
    return f"{heading} " if heading and settings.headings else ""


def read(
    source: DocumentFile, config: RagSettings, former: Metadata | None = None
) -> Iterator[tuple[Metadata, list[Passage]]]:
    """A file that cannot be read has no passages. It keeps its `former` metadata, and so still ends older versions."""
    path, chunk = source.file.path, config.rag.chunk
    sidecar = _pairs(source.sidecar.path, config) if source.sidecar else []
    folders = {level: _of_folder(file.path, config) for level, file in source.folder_files.items()}

    def described(outline: Outline, name: str, place: str = "", is_marked: bool = True) -> Metadata:
        try:
            properties, found = sorted_properties(outline.properties)
            # People cannot easily change a property, so the sidecar may overrule one.
            properties = [pair for pair in properties if key_of(pair[0]) not in {key_of(key) for key, _ in sidecar}]
            title = outline.title or ("" if place else path.name.partition(".")[0])
            own = metadata_of(outline.pairs + properties + sidecar, name, title)
        except (UserError, RecursionError) as error:
            raise UserError(f"{', '.join(filter(None, [str(path), place]))}: {error}") from None
        if not is_marked:
            return holding.settled(dataclasses.replace(own, marks=[]), [], "/", folders)
        return holding.settled(own, [*holding.marks_in(outline), *found], f"{source.top}/{source.name}", folders)

    if format_of(path) == ".jsonl":
        # A benchmark's corpus has titles such as "Draft genome of a mite", and has to be ranked whole.
        is_benchmark = path.name == "corpus.jsonl" and (path.parent / "queries.jsonl").exists()
        for place, record in read_json(path, Reading(encoding=config.data.encoding)):
            try:
                name, outline = _of_record(record)
            except (UserError, RecursionError) as error:
                raise UserError(f"{path}, {place}: {error}") from None
            metadata = described(outline, name, place, not is_benchmark)
            yield metadata, list(passages_of(outline, chunk if chunk.records else None))
        return
    try:
        outline = _outline(source, config)
    except Unreadable as error:
        metadata = former or described(Outline(), source.name)
        cause = Mark(
            UNREADABLE, re.sub(rf"^{re.escape(str(path))},?", "it", str(error)).replace("it line", "its line"), ""
        )
        yield dataclasses.replace(metadata, marks=[cause, *(x for x in metadata.marks if x.kind != UNREADABLE)]), []
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    else:
        yield described(outline, source.name), list(passages_of(outline, chunk))


def _outline(source: DocumentFile, config: RagSettings) -> Outline:
    path, kind = source.file.path, format_of(source.file.path)
    too_large = f"it is larger than the limit of {MAX_BYTES:,} bytes. Split it."
    if is_too_large(path, source.file.size):
        raise Unreadable(too_large)
    try:
        content = _text(path, config) if kind in _OF_TEXT else _bytes(path)
    except UserError as error:
        raise Unreadable(str(error)) from None
    if len(content) > MAX_BYTES:
        raise Unreadable(too_large)
    try:
        outline = _OF_TEXT[kind](content) if isinstance(content, str) else _OF_BYTES[kind](content)
    except RecursionError:
        raise Unreadable("it nests too deeply.") from None
    if isinstance(content, str):  # Groups in a comment, or in front matter that is not at the top, have no effect.
        outline.openings.append(GROUPS_LINE.findall(content[:2000]))
    return outline


def _bytes(path: Path) -> bytes:
    with open_bytes(path) as file:
        return file.read(MAX_BYTES + 1)


def _text(path: Path, config: RagSettings) -> str:
    with open_text(path, config.data.encoding) as file:
        if len(text := file.read(MAX_TEXT + 1)) > MAX_TEXT:
            raise UserError(f"{path} is longer than the limit of {MAX_TEXT:,} characters. Split it.")
    return without_nul(text, path)


def _pairs(path: Path, config: RagSettings) -> Pairs:
    text = _text(path, config)
    try:
        return yaml_pairs(text)
    except UserError as error:
        raise UserError(f"{path}: {error}") from None


def _of_folder(path: Path, config: RagSettings) -> Metadata:
    pairs = _pairs(path, config)
    try:
        if odd := [name for name, _ in pairs if key_of(name) in ("id", "title", "version")]:
            raise UserError(f"{odd[0]} belongs to one document, not to a folder. Take it out.")
        folder = metadata_of(pairs, "", "")
    except UserError as error:
        raise UserError(f"{path}: {error}") from None
    return dataclasses.replace(folder, marks=[each._replace(place=f"{each.place} in {path}") for each in folder.marks])


def _of_record(record: Any) -> tuple[str, Outline]:
    fields = document_of(record, _RECORD).record  # type: ignore[union-attr]
    inner = record.get("metadata")
    pairs: Pairs = list(record.items())
    if isinstance(inner, dict):
        pairs = [*(pair for pair in pairs if pair[0] != "metadata"), *inner.items()]
    # With an _id, an id is what versions share.
    outline = Outline([pair for pair in pairs if pair[0].casefold() not in ("_id", "text")])
    outline.paragraph(str(fields["text"] or record.get("title") or ""))
    return fields["id"], outline


def passages_of(outline: Outline, chunk: ChunkConfig | None) -> Iterator[Passage]:
    for section in outline.sections:
        held: list[Sentence] = []
        for sentence in (part for each in section.sentences for part in _fitting(each, chunk)):
            if chunk and _size([*held, sentence]) > chunk.size:
                yield Passage(section.name, section.page, held)
                while held and (_size(held) > chunk.overlap or _size([*held, sentence]) > chunk.size):
                    held = held[1:]
            held.append(sentence)
        if held:
            yield Passage(section.name, section.page, held)


def _size(sentences: list[Sentence]) -> int:
    return sum(len(each.text) + 1 for each in sentences) - 1


def _fitting(sentence: Sentence, chunk: ChunkConfig | None) -> list[Sentence]:
    """A sentence longer than a passage is cut between words. With marks in it, each part quotes the whole."""
    if not chunk or len(sentence.text) <= chunk.size:
        return [sentence]
    marked = sentence.text != " ".join(sentence.quote.split()) and len(sentence.quote) < 10 * chunk.size
    parts = textwrap.wrap(sentence.text, chunk.size, break_on_hyphens=False)
    return [Sentence(part, sentence.quote if marked else part, sentence.lead) for part in parts]
