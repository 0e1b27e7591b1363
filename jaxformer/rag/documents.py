"""From a folder to its documents, and from each to passages."""

import itertools
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.data import files, public
from jaxformer.data.config import DataSections
from jaxformer.data.json_files import read_json
from jaxformer.data.records import Reading, Role, document_of
from jaxformer.data.textfile import format_of, open_text, without_nul
from jaxformer.rag import markup
from jaxformer.rag.config import ChunkConfig, RagSettings
from jaxformer.rag.markup import Outline, Sentence
from jaxformer.rag.metadata import MAX_FRONT_MATTER, Metadata, Pairs, check_opening, metadata_of, yaml_pairs

MAX_TEXT, MAX_PDF_BYTES = 2**23, 2**27
_READERS = {".md": markup.of_markdown, ".markdown": markup.of_markdown, ".txt": markup.of_text}
_READERS |= {".html": markup.of_html, ".htm": markup.of_html}
_RECORD = Reading((Role("id", ("_id", "id"), "label"), Role("text", ("text",), "any")), scored=True)


class DocumentFile(NamedTuple):
    """A file to index, with the YAML file beside it that holds its metadata."""

    name: str  # Within the folder.
    file: files.File
    sidecar: files.File | None

    @property
    def hashes(self) -> list[str]:
        return [each.sha256 for each in (self.file, self.sidecar) if each]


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


def sources_of(docs: str, config: DataSections, skip: Path | None = None) -> tuple[list[DocumentFile], list[str]]:
    """The documents in a file, a folder or a glob, and the names of other files. `skip` is the index's folder."""
    place = storage.path(public.locate(docs, config))
    root = next(each for each in (place, *place.parents) if each.is_dir())
    found = {path: stamp for path, stamp in files.expand(str(place)).items() if not _is_aside(path, skip)}
    readable = [path for path in found if format_of(path) in (*_READERS, ".pdf", ".jsonl")]
    if not readable:
        raise UserError(f"{docs} has no document. Their names end in .md, .txt, .html, .pdf or .jsonl.")
    # Looked for on the disk, because a glob for *.pdf would leave them out, and with them the groups.
    beside = {folder: _sidecars(folder) for folder in {path.parent for path in readable}}
    sidecars = {path: sidecar for path in readable if (sidecar := _sidecar(path, beside[path.parent]))}
    stamps = {path: storage.stamp_of(path) for path in sidecars.values()} | {path: found[path] for path in readable}
    skipped = [path for path in found if path not in stamps]
    for path in skipped:
        small = format_of(path) in (".yaml", ".yml", ".json") and found[path][0] <= MAX_FRONT_MATTER
        if small and re.search(r"(?i)\bgroups?\W{0,2}:", _text(path, config)):
            raise UserError(
                f"{path} names groups, and belongs to no document. Name it after one, as in leave.pdf.yaml."
            )
    known = {file.path: file for file in files.identify(stamps, config.cache)}
    sources = [
        DocumentFile(
            path.relative_to(root).as_posix(), known[path], known[sidecars[path]] if path in sidecars else None
        )
        for path in readable
    ]
    return sources, [path.relative_to(root).as_posix() for path in skipped]


def _is_aside(path: Path, index: Path | None) -> bool:
    if path.name == "queries.jsonl" or path.parent.name == "qrels":
        return any((folder / "corpus.jsonl").exists() for folder in path.parents[:2])
    return index is not None and not storage.in_bucket(path) and path.resolve().parent == index.resolve()


def _sidecars(folder: Path) -> dict[str, list[Path]]:
    listed = sorted((each for each in storage.children(folder) if format_of(each) in (".yaml", ".yml")), key=_stem)
    return {stem: list(paths) for stem, paths in itertools.groupby(listed, _stem)}


def _stem(path: Path) -> str:
    return path.stem.casefold()


def _sidecar(path: Path, beside: dict[str, list[Path]]) -> Path | None:
    found = beside.get(path.name.casefold(), []) + beside.get(_stem(path), [])
    if found[1:]:
        raise UserError(f"{found[0]} and {found[1]} both describe {path.name}. Keep one.")
    return found[0] if found else None


def _text(path: Path, config: DataSections) -> str:
    with open_text(path, config.data.encoding) as file:
        if len(text := file.read(MAX_TEXT + 1)) > MAX_TEXT:
            raise UserError(f"{path} is longer than the limit of {MAX_TEXT:,} characters. Split it.")
    return without_nul(text, path)


def read(source: DocumentFile, config: RagSettings) -> Iterator[tuple[Metadata, list[Passage]]]:
    path, chunk, kind = source.file.path, config.rag.chunk, format_of(source.file.path)
    sidecar = _text(source.sidecar.path, config) if source.sidecar else ""
    records = read_json(path, Reading(encoding=config.data.encoding)) if kind == ".jsonl" else [("", None)]
    text = _text(path, config) if kind in _READERS else ""
    for place, record in records:
        try:
            if place:
                name, outline = _of_record(record)
            elif kind == ".pdf" and source.file.size > MAX_PDF_BYTES:
                raise UserError(f"it is larger than the limit of {MAX_PDF_BYTES:,} bytes.")
            else:
                outline = markup.of_pdf(storage.read_bytes(path)) if kind == ".pdf" else _READERS[kind](text)
                name, outline.title = source.name, outline.title or path.name.partition(".")[0]
            metadata = metadata_of(
                outline.pairs + yaml_pairs(sidecar) if sidecar else outline.pairs, name, outline.title
            )
            if not place:
                opening = itertools.islice((x.text for each in outline.sections for x in each.sentences), 20)
                check_opening(metadata, "\n".join([text[:2000], *opening]))
        except (UserError, RecursionError) as error:
            raise UserError(f"{', '.join(filter(None, [str(path), place]))}: {error}") from None
        yield metadata, list(passages_of(outline, None if place and not chunk.records else chunk))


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
