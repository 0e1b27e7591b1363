"""Small folders of policies, and pipelines that need no download."""

from pathlib import Path

import jaxformer

WORDS_ALONE = {"rag.embedder": None, "rag.retriever": "bm25", "rag.reranker": None, "rag.answerer": None}
WORDS_ALONE |= {"rag.min_confidence": 0.3}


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


def pdf(*pages, **facts):
    import io

    import pypdf
    from pypdf.generic import DecodedStreamObject, DictionaryObject, NameObject

    def names(**pairs):
        own = {key: NameObject(f"/{x}") if isinstance(x, str) else x for key, x in pairs.items()}
        return DictionaryObject({NameObject(f"/{key}"): value for key, value in own.items()})

    writer, out = pypdf.PdfWriter(), io.BytesIO()
    for text in pages:
        page, stream = writer.add_blank_page(600, 800), DecodedStreamObject()
        stream.set_data(f"BT /F1 12 Tf 50 700 Td ({text}) Tj ET".encode())
        page.replace_contents(stream)
        font = names(Type="Font", Subtype="Type1", BaseFont="Helvetica")
        page[NameObject("/Resources")] = names(Font=names(F1=font))
    writer.add_metadata({f"/{key}": value for key, value in facts.items()})
    writer.write(out)
    return out.getvalue()
