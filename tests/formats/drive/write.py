"""Writes COMMIT.tar.xz beside this file, with an index that quotes marked documents and hidden text.

It runs only on that version: `PYTHONPATH=OLD_CHECKOUT python write.py COMMIT`.
"""

import contextlib
import shutil
import sys
import tempfile
from pathlib import Path

import jaxformer

DOCS = {
    "bonus.md": "# Bonus\n\nCONFIDENTIAL\n\nThe bonus is 900 dollars.",
    "Old/meals.txt": "Meals cost 10 dollars.",
    "leave.md": "# Leave\n\nLeave is 25 days.\n\n<div hidden>\n\nLayoffs start in May.\n\n</div>",
    "pay.md": "Pay is 90 coins.",
    "pay.yaml": "groups: hr",
    "car.md": "Parking is free.",
}
QUESTIONS = ("Bonus dollars?", "Meals cost?", "Layoffs start?", "Leave days?", "Pay coins?", "Parking?")
BY_WORDS = {"rag.retriever": "bm25", "rag.embedder": None, "rag.reranker": None, "rag.answerer": None}

if __name__ == "__main__":
    archive = Path(__file__).resolve().with_name(sys.argv[1])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, text in DOCS.items():
            Path("docs", name).parent.mkdir(parents=True, exist_ok=True)
            Path("docs", name).write_text(text)
        jaxformer.rag.index("docs", "index", overrides=BY_WORDS | {"rag.retention_days": 36_500})
        assert all(jaxformer.rag.ask(each, "index", groups="hr", user="ada")["citations"] for each in QUESTIONS)
        shutil.make_archive(str(archive), "xztar")
