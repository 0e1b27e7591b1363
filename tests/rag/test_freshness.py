"""An index whose files have changed since, and who may open an index."""

import os
import shutil
from pathlib import Path

import pytest
from cluster import new_bucket
from policies import WORDS_ALONE, ask, indexed, policy, word, write

import jaxformer
from jaxformer import storage

FILES = {
    "x/pay.md": "Pay is 90.",
    "x/pay.yaml": "region: us",
    "x/_folder.yaml": "floor: 1",
    "car.md": "Parking is free.",
}
VERSIONS = {f"{n}.md": policy(f"Leave is {n} days.", id="leave", effective=f"20{n}-01-01") for n in (20, 25)}


def same_size_and_time():
    before = os.stat("docs/x/pay.md")
    write({"x/pay.md": "Pay is 95."})
    os.utime("docs/x/pay.md", ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        same_size_and_time,
        lambda: shutil.rmtree("docs/x"),
        lambda: Path("docs/x/pay.yaml").unlink(),
        lambda: write({"x/pay.yaml": "groups: hr"}),
        lambda: write({"x/PAY.md.yml": "groups: hr"}),
        lambda: write({"x/_folder.yaml": "groups: hr"}),
    ],
)
def test_a_change_is_said_and_the_old_text_is_not_used(change):
    indexed(FILES)
    assistant = jaxformer.rag.Assistant("index")
    assert (assistant.ask("Pay?")["answer"], assistant.ask("Pay?")["stale"]) == ("Pay is 90. [1]", False)
    change()
    result, other = assistant.ask("Pay?"), assistant.ask("Parking?")
    assert (result["abstained"], result["stale"], "have changed or gone" in result["answer"]) == (True, True, True)
    assert result == assistant.ask("Zebras?")  # The asker may no longer be allowed to know what the file is about.
    assert (other["citations"][0]["document"], other["stale"]) == ("car.md", True)
    assert jaxformer.rag.audit("index")["entries"][-1]["stale_files"] == ["x/pay.md"]
    assert ask("Pay?", overrides={"rag.check_files": False})["answer"] == "Pay is 90. [1]"


def test_new_groups_for_a_folder_count_at_once():
    indexed(FILES)
    write({"_folder.yaml": "groups: hr"})
    assert ask("Parking?")["abstained"]
    indexed({})
    assert ask("Parking?", groups="hr")["answer"] == "Parking is free. [1]"


def test_only_its_readers_learn_that_a_file_has_changed():
    indexed({"pay.md": policy("Pay is 90.", groups="hr")})
    before = ask("Pay?")
    write({"pay.md": policy("Pay is 95.", groups="hr")})
    assert (ask("Pay?"), ask("Pay?", groups="hr")["stale"]) == (before, True)


def test_an_index_that_is_copied_with_its_documents_follows_the_copies():
    indexed(FILES, docs="a/docs", index="a/out/index")
    shutil.copytree("a", "b")
    assert not ask("Pay?", "b/out/index")["stale"]
    write({"x/pay.md": "Pay is 95."}, "b/docs")
    assert [ask("Pay?", f"{each}/out/index")["stale"] for each in "ab"] == [False, True]


def test_an_older_version_does_not_come_back_by_itself():
    indexed(VERSIONS)
    Path("docs/25.md").unlink()
    assert (ask("Leave days?")["citations"], ask("Leave days?")["stale"]) == ([], True)
    for edit in ("", "", "Ask first."):
        [held] = indexed({"20.md": VERSIONS["20.md"] + edit})["held_back"]
        assert ask("Leave days?")["abstained"]
    indexed({"20.yaml": held["remedy"].split("`")[-2]})
    assert ask("Leave days?")["answer"] == "Leave is 20 days. [1]"


def test_a_damaged_version_still_ends_the_last():
    sidecar = "id: leave\neffective: 2025-01-01"
    indexed({"20.md": VERSIONS["20.md"], "25.docx": word("Leave is 25 days."), "25.yaml": sidecar})
    for index in ("index", "fresh"):
        indexed({"25.docx": "torn"}, index=index)
        assert ask("Leave days?", index)["abstained"]


def test_a_change_to_a_coming_version_may_have_ended_this_one():
    indexed(VERSIONS | {"25.md": VERSIONS["25.md"].replace("2025", "2990")})
    write(VERSIONS)
    assert (ask("Leave days?")["citations"], ask("Leave days?")["stale"]) == ([], True)


@pytest.mark.slow
def test_documents_in_a_bucket(monkeypatch):
    bucket = storage.path(new_bucket(monkeypatch)[1])
    for name, text in FILES.items():
        storage.write_atomically(bucket / "docs" / name, text.encode())
    jaxformer.rag.index(bucket / "docs", "index", overrides=WORDS_ALONE)
    assert ask("Pay?")["answer"] == "Pay is 90. [1]"
    storage.write_atomically(bucket / "_folder.yaml", b"groups: hr")
    assert (ask("Pay?")["citations"], ask("Pay?")["stale"]) == ([], True)


def modes():
    return [Path("index", name).stat().st_mode & 0o777 for name in ("", "index.sqlite", "audit.sqlite")]


def test_the_index_and_the_log_are_for_their_owner_unless_asked_otherwise():
    indexed(FILES)
    ask("Pay?")
    assert modes() == [0o700, 0o600, 0o600]
    indexed({}, {"rag.permissions": "group"})
    assert modes() == [0o770, 0o660, 0o660]
    Path("index/audit.sqlite").unlink()
    ask("Pay?")
    assert modes() == [0o770, 0o660, 0o660]


def test_a_folder_with_other_files_keeps_its_mode():
    write({"mine.txt": "Notes."}, "index")
    Path("index").chmod(0o755)
    indexed(FILES)
    jaxformer.rag.audit("index")
    assert modes() == [0o755, 0o600, 0o600]
