"""An index from before marks were read (see drive/write.py)."""

import shutil
from pathlib import Path

import pytest
from policies import ask, word, write

import jaxformer

ARCHIVE = Path(__file__).resolve().with_name("drive") / "0527c5d.tar.xz"
QUESTIONS = ("Bonus dollars?", "Meals cost?", "Layoffs start?", "Leave days?", "Pay coins?", "Parking?")


@pytest.fixture(autouse=True)
def _old():
    shutil.unpack_archive(ARCHIVE, ".", filter="data")


def answered(**options):
    return [each for each in QUESTIONS if ask(each, groups="hr", **options)["citations"]]


def test_a_question_gives_it_every_protection_and_adds_no_document():
    write({"new.docx": word("The bonus is 5 dollars.")})
    assert answered() == ["Leave days?", "Pay coins?", "Parking?"]
    assert not ask("Parking?")["stale"]
    assert b"Layoffs" not in Path("index/index.sqlite").read_bytes()
    assert not any(each.stat().st_mode & 0o077 for each in (Path("index"), *Path("index").iterdir()))
    assert len(jaxformer.rag.audit("index", user="ada")["entries"]) == len(QUESTIONS)


def test_indexing_reads_its_unchanged_files_again():
    result = jaxformer.rag.index("docs", "index")
    assert (result["changed"], [each["document"] for each in result["held_back"]]) == (
        [],
        ["Old/meals.txt", "bonus.md"],
    )
    assert answered() == ["Leave days?", "Pay coins?", "Parking?"]


def test_what_changed_before_the_upgrade_is_not_used():
    write({"car.md": "Parking is dear.", "pay.yaml": "groups: board"})
    assert (answered(), ask("Parking?")["stale"]) == (["Leave days?"], True)


def test_without_its_files_it_goes_by_the_stored_text_until_they_are_back():
    Path("docs").rename("away")
    assert answered() == []
    assert not {"Bonus dollars?", "Meals cost?"} & set(answered(overrides={"rag.check_files": False}))
    Path("away").rename("docs")
    assert answered() == ["Leave days?", "Pay coins?", "Parking?"]
