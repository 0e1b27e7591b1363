"""What Word and Excel files share: a ZIP archive of XML, with properties."""

import contextlib
import io
import warnings
import zipfile
from collections.abc import Iterator
from typing import Any

from jaxformer.core.errors import UserError, from_extra
from jaxformer.rag.markup import Unreadable
from jaxformer.rag.metadata import FIELDS, Pairs, key_of, sorted_properties

MAX_XML = 2**26
_CORE = ("title", "subject", "keywords", "category", "description", "contentStatus")


@contextlib.contextmanager
def archive_of(content: bytes, kind: str) -> Iterator[zipfile.ZipFile]:
    """Whatever fails within the block is put down to the file."""
    if content.startswith(b"\xd0\xcf\x11\xe0"):
        raise Unreadable("it is protected by a password, or has the format of Office 2003. Save a copy without that.")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings(action="ignore"):
            sizes = {each.filename: each.file_size for each in archive.infolist()}
            text = sum(size for name, size in sizes.items() if name.endswith((".xml", ".rels")))
            if text > MAX_XML or sum(sizes.values()) > 4 * MAX_XML:
                raise Unreadable(
                    f"it unpacks to more than the limit of {MAX_XML:,} bytes of XML, or 4 times that in all."
                )
            yield archive
    except UserError:
        raise
    except Exception as error:  # A damaged file can fail anywhere in the library.
        raise Unreadable(f"it cannot be read as {kind} ({error}). Open it, and save it again.") from None


def parsed(xml: bytes) -> Any:
    etree = from_extra("lxml.etree", "rag")
    return etree.fromstring(xml, etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True))


def name_of(element: Any) -> str:
    """Without its namespace."""
    return str(element.tag).rpartition("}")[2]


def properties_of(archive: zipfile.ZipFile) -> Pairs:
    """Those that are metadata or marks. Templates and add-ins leave dozens of others."""
    parts = {name: parsed(archive.read(name)) for name in archive.namelist() if name.startswith("docProps/c")}
    pairs = [(name_of(each), each.text) for each in parts.get("docProps/core.xml", ()) if name_of(each) in _CORE]
    pairs += [(each.get("name", ""), "".join(each.itertext())) for each in parts.get("docProps/custom.xml", ())]
    return [pair for pair in pairs if pair[1] and (key_of(pair[0]) in FIELDS or sorted_properties([pair])[1])]
