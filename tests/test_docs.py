"""Runs the manual. A block that starts with `# NAME.py` is saved as that file, and the others are run in order."""

import re
import shlex
from pathlib import Path

import pytest
from support import ROOT, prose

from jaxformer.cli import main

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"```(sh|python)\n(.*?)```", re.DOTALL)


def with_blocks():
    for page in PAGES:
        if blocks := "".join(text for _, text in BLOCK.findall(page.read_text())):
            yield pytest.param(page, id=page.name, marks=[pytest.mark.gpu_compiler] * ("--topology" in blocks))


@pytest.mark.slow
@pytest.mark.parametrize("page", with_blocks())
def test_commands_and_code_run(page):
    Path("notes.txt").write_text("\n".join(prose(2000)))
    Path("reviews.csv").write_text(
        "Review,Stars\n" + "".join(f"{line},{(1, 5)[len(line) % 2]}\n" for line in prose(500))
    )
    for language, text in BLOCK.findall(page.read_text()):
        if named := re.match(r"# (\w+\.py)\n", text):
            Path(named[1]).write_text(text)
        elif language == "python":
            exec(text, {})
        else:
            for words in (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines()):
                if words[0] == "jaxformer":
                    assert main(words[1:]) == 0, words
                elif words[0] == "make":
                    assert f"\n{words[1]}:" in (ROOT / "Makefile").read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
