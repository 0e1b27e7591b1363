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
        pages = [page.extract_text(visitor_text=note_watermark) for page in reader.pages]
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
