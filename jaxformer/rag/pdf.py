"""A PDF's pages, with its properties and whatever is stamped on it."""

import io
import logging
import math
import re
from collections import Counter
from typing import Any

from jaxformer.core.errors import from_extra
from jaxformer.rag.markup import Outline, Section, Unreadable, add_paragraphs

MAX_PAGES = 5000
WATERMARK_POINTS = 40
_MAY_HIDE = re.compile(rb"\b(?:[37]\s+Tr|1(?:\.0*)?\s+r?g|0(?:\.0*)?\s+k)\b")
_WHITE = {b"g": [1], b"rg": [1, 1, 1], b"k": [0, 0, 0, 0]}
_FILLS = (b"f", b"F", b"f*", b"B", b"B*", b"b", b"b*")


def of_pdf(content: bytes) -> Outline:
    pypdf, stamped = from_extra("pypdf", "rag"), list[str]()
    logging.getLogger("pypdf").setLevel(logging.ERROR)

    def note_watermark(text: str, page_matrix: Any, text_matrix: Any, _font: Any, size: float) -> None:
        across, up = pypdf.mult(text_matrix, page_matrix)[:2]
        is_slanted = min(abs(across), abs(up)) > 0.2 * max(abs(across), abs(up))
        if is_slanted or size * math.hypot(across, up) >= WATERMARK_POINTS:
            stamped.append(text)

    try:
        reader = pypdf.PdfReader(io.BytesIO(content))
        if len(reader.pages) > MAX_PAGES:
            raise ValueError(f"it has more than the limit of {MAX_PAGES:,} pages")
        facts = {key.removeprefix("/"): str(reader.metadata[key]) for key in reader.metadata or ()}
        pages = [_without_unseen(page, pypdf).extract_text(visitor_text=note_watermark) for page in reader.pages]
        stamped += [text for page in reader.pages for text in _stamps(page)]
    except pypdf.errors.FileNotDecryptedError:
        raise Unreadable("it is protected by a password. Save a copy without one.") from None
    except Exception as error:  # A damaged file can fail anywhere in the library.
        raise Unreadable(f"it cannot be read as a PDF ({error}).") from None
    outline = Outline(title=facts.pop("Title", ""), sections=[], margins=stamped + _running_lines(pages))
    outline.properties = [
        pair for pair in facts.items() if pair[0] not in ("Producer", "Creator", "CreationDate", "ModDate")
    ]
    for number, text in enumerate(pages, 1):
        outline.sections.append(Section(f"page {number}", number))
        add_paragraphs(outline, text.encode(errors="replace").decode())
    return outline


def _without_unseen(page: Any, pypdf: Any) -> Any:
    """Drops white and invisible text, unless the page has a picture or a coloured area that it may lie on.

    A scan's text is invisible, and a table's header is often white.
    """
    content = page.get_contents()
    if content is None or not _MAY_HIDE.search(content.get_data()):
        return page
    is_white, mode, saved, seen = False, 0, [], []
    for operands, operator in content.operations:
        if operator in (b"Do", b"sh", b"INLINE IMAGE") or (operator in _FILLS and not is_white):
            return page
        if operator == b"q":
            saved.append((is_white, mode))
        elif operator == b"Q" and saved:
            is_white, mode = saved.pop()
        elif operator in (*_WHITE, b"cs", b"sc", b"scn"):
            is_white = operands == _WHITE.get(operator)
        elif operator == b"Tr":
            mode = operands[0]
        if operator not in (b"Tj", b"TJ", b"'", b'"') or not (mode in (3, 7) or (is_white and mode == 0)):
            seen.append((operands, operator))
    content.operations = seen
    page[pypdf.generic.NameObject("/Contents")] = content
    return page


def _stamps(page: Any) -> list[str]:
    notes = [each.get_object() for each in page.annotations or ()]
    stamps = [each for each in notes if each and each.get("/Subtype") in ("/Stamp", "/Watermark", "/FreeText")]
    # A standard stamp has a name such as /NotForPublicRelease or /SBDraft.
    names = [re.sub("(?<=.)(?=[A-Z][a-z])", " ", str(each.get("/Name", ""))) for each in stamps]
    return names + [str(each.get("/Contents", "")) for each in stamps]


def _running_lines(pages: list[str]) -> list[str]:
    """Headers and footers: lines that at least half of the pages have, but for their numbers."""
    counts = Counter(line for page in pages for line in dict.fromkeys(re.sub(r"\d+", "0", page).splitlines()))
    return [line for line, count in counts.items() if count >= max(2, len(pages) / 2)]
