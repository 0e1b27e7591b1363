"""Small folders of policies, and pipelines that need no download."""

import io
from pathlib import Path

import jaxformer

WORDS_ALONE = {"rag.embedder": None, "rag.retriever": "bm25", "rag.reranker": None, "rag.answerer": None}
WORDS_ALONE |= {"rag.reader": None, "rag.min_confidence": 0.3}


def policy(text, **fields):
    return "---\n" + "".join(f"{key}: {value}\n" for key, value in fields.items()) + f"---\n{text}\n"


def write(files, folder="docs"):
    for name, content in files.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(folder)


def indexed(files, overrides=None, docs="docs", index="index"):
    return jaxformer.rag.index(write(files, docs), index, overrides=WORDS_ALONE | (overrides or {}))


def ask(question, index="index", **options):
    return jaxformer.rag.ask(question, index, **options)


def pdf(*pages, watermark="", password="", **facts):
    import pypdf
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def names(**pairs):
        own = {key: NameObject(f"/{x}") if isinstance(x, str) else x for key, x in pairs.items()}
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in own.items()})

    writer, out = pypdf.PdfWriter(), io.BytesIO()
    for text in pages:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        lines = " 0 -14 Td ".join(f"({line}) Tj" for line in text.split("\n"))
        slanted = f"BT /F1 30 Tf 0.7 0.7 -0.7 0.7 200 300 Tm ({watermark}) Tj ET " if watermark else ""
        stream.set_data(f"BT /F1 12 Tf 50 700 Td {lines} ET {slanted}".encode())
        page.replace_contents(stream)
        font = names(Type="Font", Subtype="Type1", BaseFont="Helvetica")
        page[NameObject("/Resources")] = names(Font=names(F1=font))
    writer.add_metadata({f"/{key}": value for key, value in facts.items()})
    if password:
        writer.encrypt(password)
    writer.write(out)
    return out.getvalue()


def saved(document):
    document.save(out := io.BytesIO())
    return out.getvalue()


def word(*blocks, header="", footer="", **properties):
    """A block is a paragraph's text, its text and style, a table's rows, or WordprocessingML."""
    import docx

    document = docx.Document()
    for block in blocks:
        if isinstance(block, list):
            table = document.add_table(0, len(block[0]))
            for texts in block:
                for cell, text in zip(table.add_row().cells, texts, strict=True):
                    cell.text = text
        elif isinstance(block, str) and block.startswith("<"):
            document.element.body.sectPr.addprevious(word_xml(block))
        else:
            document.add_paragraph(*block if isinstance(block, tuple) else [block])
    for part, text in ((document.sections[0].header, header), (document.sections[0].footer, footer)):
        part._element.append(word_xml(text)) if text.startswith("<") else part.add_paragraph(text)
    for name, value in properties.items():
        setattr(document.core_properties, name, value)
    return saved(document)


def word_xml(text):
    from docx.oxml import ns, parse_xml

    return parse_xml(f'<x {ns.nsdecls("w")} xmlns:v="urn:schemas-microsoft-com:vml">{text}</x>')[0]


def excel(rows, name="Sheet", edit=lambda sheet: None):
    import openpyxl

    book = openpyxl.Workbook()
    book.active.title = name
    for row in rows:
        book.active.append(row)
    edit(book.active)
    return saved(book)
