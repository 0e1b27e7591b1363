"""What a document hides from its readers is hidden from those who ask about it."""

from pathlib import Path

import pytest
from policies import pdf

import jaxformer

BY_WORDS = {"rag.retriever": "bm25", "rag.embedder": None, "rag.reranker": None, "rag.answerer": None}
SECRET = "The bonus pool is 900 dollars."


@pytest.mark.parametrize(
    "hiding",
    [
        "<div hidden>\n\n{}\n\n</div>",
        '<div style="display: none">\n<div>\n\nNotes.\n\n</div>\n\n## Pay\n\n{}\n</div>',
        "Old rules: <del>one.\n\n{}</del>",
        "<div>\n<!-- A note.\n\n{} -->\n</div>",
        "<style>.a, #b p {{ display: none }}</style>\n\n<div class=a>\n\n{}\n\n</div>",
        "<div style='font-size:0px'>\n\n{}\n\n</div>",
        "Once: <del>\n- {}</del>",
        "Parking is free.\n\n<DIV HIDDEN>\n\n{}",
    ],
)
def test_a_blank_line_does_not_end_what_is_hidden(hiding):
    after = "" if "Parking" in hiding else "\n\nParking is free."
    Path("rules.md").write_text("# Rules\n\nStaff get 25 days of leave.\n\n" + hiding.format(SECRET) + after)
    jaxformer.rag.index("rules.md", "index", overrides=BY_WORDS)
    answers = [jaxformer.rag.ask(each, "index")["answer"] for each in ("Bonus pool?", "Days of leave?", "Parking?")]
    assert "900" not in answers[0]
    assert "25 days" in answers[1]
    assert "free" in answers[2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.md", "| Kind | Days |\n|-|-|\n| Leave | 25 <!-- 900 --> |"),
        ("a.md", "| Kind | Days |\n|-|-|\n| Leave | ~~900~~ 25 |"),
        ("a.md", "| Kind | Days |\n|-|-|\n| Leave | 25 | 900 |"),
        ("a.html", "<style>b, p::after {display:none} @media print {p {display:none}}</style><p>Leave: 25 days<b>900"),
    ],
)
def test_a_quote_has_only_what_is_shown(name, text):
    Path(name).write_text(text)
    jaxformer.rag.index(name, "index", overrides=BY_WORDS)
    [cited] = jaxformer.rag.ask("Days of leave?", "index")["citations"]
    assert ("25" in cited["quote"], "900" in cited["quote"]) == (True, False)


@pytest.mark.parametrize(
    ("drawn", "is_seen"), [("1 g", False), ("1 1 1 rg", False), ("3 Tr", False), ("0 0 600 800 re f 1 g", True)]
)
def test_a_pdfs_white_text_is_read_only_where_it_may_lie_on_a_colour(drawn, is_seen):
    Path("a.pdf").write_bytes(pdf(f"Parking is free. ) Tj q {drawn} ({SECRET}) Tj Q ( Leave is long."))
    jaxformer.rag.index("a.pdf", "index", overrides=BY_WORDS)
    answers = [jaxformer.rag.ask(each, "index")["answer"] for each in ("Bonus pool?", "Leave?")]
    assert ("900" in answers[0], "long" in answers[1]) == (is_seen, True)
