"""A Word document as it reads with its tracked changes accepted: without comments, hidden text or struck text."""

import io
import re
from collections.abc import Iterator
from typing import Any

from jaxformer.core.errors import from_extra
from jaxformer.rag import office
from jaxformer.rag.grids import Spanned, add_rows
from jaxformer.rag.markup import Outline
from jaxformer.rag.office import name_of

W = "{http://schemas.openxmlformats.org/wordprocessingml/2006/main}"
_UNSEEN = {"del", "moveFrom", "Fallback", "pPr", "rPr", "sdtPr", "sectPr", "rt"}
_SIGNS = {"tab": "\t", "ptab": "\t", "br": "\n", "cr": "\n", "noBreakHyphen": "-"}
_OFF = ("0", "false", "off")


def of_word(content: bytes) -> Outline:
    docx = from_extra("docx", "rag")
    with office.archive_of(content, "a Word file") as archive:
        document = docx.Document(io.BytesIO(content))
        parts = {id_: each.target_part for id_, each in document.part.rels.items() if not each.is_external}
        notes = [office.parsed(part.blob) for part in parts.values() if part.content_type.endswith("notes+xml")]
        reader = _Reader(document.styles.element, notes, document.element.find(f"{W}background") is not None)
        outline = Outline(properties=office.properties_of(archive))
        reader.add(outline, document.element.body)
        for part in parts.values():
            if part.content_type.endswith(("header+xml", "footer+xml")):
                lines = (reader.text(each) for each in _within(part.element, "p", nested=True))
                outline.margins += [piece for line in lines for piece in re.split("[\t\n]", line)]
                outline.margins += [each.get("string", "") for each in part.element.iter("{*}textpath")]
    return outline


def _value(element: Any, path: str) -> str | None:
    """None if there is no such element. One without a value switches something on."""
    found = element.find("/".join(W + name for name in path.split("/")))
    return None if found is None else found.get(f"{W}val", "on")


def _within(element: Any, *names: str, nested: bool = False) -> Iterator[Any]:
    """The outermost elements of these names, through wrappers such as content controls and tracked insertions."""
    for child in element:
        name = name_of(child)
        if name in _UNSEEN or (name == "sdt" and _value(child, "sdtPr/showingPlcHdr")):
            continue
        if (name == "tr" and _value(child, "trPr/del")) or (name == "tc" and _value(child, "tcPr/cellDel")):
            continue
        if name in ("anchor", "inline", "shape") and _is_hidden_shape(child):
            continue
        if name in names:
            yield child
        if nested or name not in names:
            yield from _within(child, *names, nested=nested)


def _is_hidden_shape(shape: Any) -> bool:
    is_hidden = any(each.get("hidden") in ("1", "true") for each in shape.iterchildren("{*}docPr"))
    return is_hidden or "visibility:hidden" in shape.get("style", "")


class _Reader:
    def __init__(self, styles: Any, notes: list[Any], has_background: bool) -> None:
        self._styles = {each.get(f"{W}styleId"): each for each in styles.iterchildren(f"{W}style")}
        self._notes = {(name_of(each), each.get(f"{W}id")): each for part in notes for each in part}
        self._has_background = has_background

    def _with_styles(self, element: Any, path: str) -> list[Any]:
        """The element, its style, and the styles that that is based on."""
        chain, name = [element], _value(element, path)
        while (style := self._styles.get(name)) is not None and style not in chain:
            chain.append(style)
            name = _value(style, "basedOn")
        return chain

    def _runs(self, paragraph: Any) -> Iterator[tuple[Any, bool]]:
        """Each run that is seen, and whether it is raised."""
        outer = self._with_styles(paragraph, "pPr/pStyle")
        for run in _within(paragraph, "r"):
            chain = self._with_styles(run, "rPr/rStyle") + outer[1:]
            # The nearest setting comes last, and so it stays.
            font = {name_of(x): x.get(f"{W}val", "on") for each in chain[::-1] for x in each.iterfind(f"{W}rPr/*")}
            if any(font.get(name, "off") not in _OFF for name in ("vanish", "strike", "dstrike")):
                continue
            is_white = font.get("color", "").upper() == "FFFFFF" and not font.keys() & {"shd", "highlight"}
            if font.get("sz") not in ("1", "2") and not (is_white and self._is_on_white(outer)):
                yield run, font.get("vertAlign") == "superscript"

    def _is_on_white(self, chain: list[Any]) -> bool:
        is_boxed = any(name_of(each) in ("tc", "txbxContent") for each in chain[0].iterancestors())
        return not (self._has_background or is_boxed or any(_value(each, "pPr/shd") for each in chain))

    def text(self, paragraph: Any) -> str:
        pieces = []
        for run, is_raised in self._runs(paragraph):
            text = "".join((x.text or "") if name_of(x) == "t" else _SIGNS.get(name_of(x), "") for x in run)
            pieces.append(f"^{text}" if is_raised and text[:1].isdigit() else text)  # Or $500 with note 1 is $5001.
        return "".join(pieces)

    def _asides(self, paragraph: Any) -> Iterator[Any]:
        """Its text boxes, footnotes and endnotes. A note is read only once."""
        for run, _ in self._runs(paragraph):
            for each in _within(run, "txbxContent", "footnoteReference", "endnoteReference"):
                key = name_of(each).removesuffix("Reference"), each.get(f"{W}id")
                if (aside := each if key[0] == "txbxContent" else self._notes.pop(key, None)) is not None:
                    yield aside

    def add(self, outline: Outline, container: Any) -> None:
        carried = ""
        for block in _within(container, "p", "tbl"):
            if name_of(block) == "tbl":
                self._add_table(outline, block)
                continue
            text, carried = carried + self.text(block), ""
            if _value(block, "pPr/rPr/del") and block.getnext() is not None and name_of(block.getnext()) == "p":
                carried = text  # Its end was deleted, so it runs into the next.
            elif text.strip():
                self._add_paragraph(outline, block, text)
            for aside in self._asides(block):
                self.add(outline, aside)

    def _add_paragraph(self, outline: Outline, paragraph: Any, text: str) -> None:
        chain = self._with_styles(paragraph, "pPr/pStyle")
        names = [(_value(style, "name") or "").casefold() for style in chain[1:]]

        def setting(path: str) -> str | None:
            return next(filter(None, (_value(each, f"pPr/{path}") for each in chain)), None)

        if names and re.fullmatch(r"toc (\d|heading)", names[0]):  # The table of contents would answer with a page.
            return
        named = next((int(name[-1]) for name in names if re.fullmatch(r"heading \d", name)), 10)
        level = int(outlined) + 1 if (outlined := setting("outlineLvl")) else named
        if "title" in names and not outline.title:
            outline.title = " ".join(text.split())
        elif level < 10:
            outline.heading(level, " ".join(text.split()))
        else:
            is_item = setting("numPr/numId") not in (None, "0")
            outline.paragraph(text, 1 + int(setting("numPr/ilvl") or 0) if is_item else 0)

    def _add_table(self, outline: Outline, table: Any) -> None:
        cells = [list(_within(row, "tc")) for row in _within(table, "tr")]
        if all(len(row) == 1 for row in cells):  # A frame around ordinary text.
            for (cell,) in cells:
                self.add(outline, cell)
            return
        rows, inner = list[list[str]](), list[Any]()
        for row, its_cells in zip(_within(table, "tr"), cells, strict=True):
            texts = [""] * min(int(_value(row, "trPr/gridBefore") or 0), 64)
            for cell in its_cells:
                blocks = list(_within(cell, "p", "tbl"))
                paragraphs = [each for each in blocks if name_of(each) == "p"]
                text = " ".join(map(self.text, paragraphs)).strip()
                if _value(cell, "tcPr/vMerge") in ("on", "continue"):
                    text = "".join(rows[-1][len(texts) : len(texts) + 1]) if rows else ""
                texts += [text, *[Spanned(text)] * (min(int(_value(cell, "tcPr/gridSpan") or 1), 64) - 1)]
                inner += [[each] for each in blocks if name_of(each) == "tbl"]
                inner += [aside for each in paragraphs for aside in self._asides(each)]
            if any(texts):
                rows.append(texts)
        add_rows(outline, rows)
        for each in inner:
            self.add(outline, each)
