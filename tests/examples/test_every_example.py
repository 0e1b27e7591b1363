"""Each example is short, uses only names that the manual shows, and sweeps against its baseline."""

import ast
import math
import re

import pytest
from support import ROOT

import jaxformer

EXAMPLES = sorted(ROOT.glob("examples/*.py"))
MANUAL = "".join(page.read_text() for page in ROOT.glob("docs/*.md") if page.stem not in ("architecture", "testing"))


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_it_is_short_and_imports_only_what_the_manual_shows(file):
    text = file.read_text()
    assert len(text.splitlines()) <= 70
    assert f"examples/{file.name}" in MANUAL
    imports = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom)]
    names = {
        name for x in imports if x.module.startswith("jaxformer") for name in (x.module, *(a.name for a in x.names))
    }
    assert [name for name in sorted(names) if not re.search(rf"\b{re.escape(name)}\b", MANUAL)] == []


@pytest.mark.slow
@pytest.mark.every_commit
@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.stem)
def test_it_passes_the_checks_and_trains_beside_its_baseline(file, corpus):
    overrides = {"data.train": [str(corpus)], "data.text_unit": "line", "mesh.data": 1, "log.progress": False}
    result = jaxformer.sweep(f"{file}:steps=2", "sweep", seeds=[0], overrides=overrides)
    assert {trial["status"] for trial in result["trials"]} == {"done"}
    means = [arm["mean"] for arm in result["arms"]]
    assert all(map(math.isfinite, means))
    assert len(set(means)) == len(means) > 1
