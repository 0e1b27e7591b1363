import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from policies import ask, indexed, pdf, policy
from support import WORDS

import jaxformer
from jaxformer import UserError

GROUPS = st.sets(st.sampled_from(["hr", "hr-leads", "legal", "h"]), max_size=2)
TEXT = st.lists(st.sampled_from(WORDS), min_size=1, max_size=8).map(" ".join)
DAYS = st.integers(1, 9).map(lambda day: f"2025-01-0{day}")
FRESH = settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])


def anew(files):
    for folder in ("docs", "index"):
        shutil.rmtree(folder, ignore_errors=True)
    indexed(files | {"about.md": "Welcome."}, {"rag.min_confidence": 0})


@FRESH
@given(st.lists(st.tuples(TEXT, GROUPS), min_size=1, max_size=8), GROUPS, TEXT)
def test_an_asker_cannot_tell_whether_forbidden_documents_exist(documents, groups, question):
    def seen(readable_only):
        anew(
            {
                f"{at}.md": policy(f"{text} {at}.", title=f"Title{at}", groups=", ".join(own) or "everyone")
                for at, (text, own) in enumerate(documents)
                if not (readable_only and own and not own & groups)
            }
        )
        result = ask(question, groups=groups)
        return result, jaxformer.rag.audit("index")["entries"][0]["passages"]

    assert seen(False) == seen(True)


@FRESH
@given(st.dictionaries(DAYS, GROUPS, min_size=1, max_size=4), DAYS, GROUPS)
def test_only_the_version_in_force_is_used_and_a_hidden_one_ends_the_last(versions, day, groups):
    files = {
        f"{at}.md": policy("Leave is long.", id="leave", effective=since, groups=", ".join(own) or "everyone")
        for at, (since, own) in enumerate(versions.items())
    }
    anew(files)
    current = max((since for since in versions if since <= day), default=None)
    readable = current and (not versions[current] or versions[current] & groups)
    result = ask("Is leave long?", groups=groups, as_of=day)
    assert [each["effective"] for each in result["citations"]] == ([current] if readable else [])
    assert len(jaxformer.rag.audit("index")["entries"][0]["passages"]) == bool(readable)


def test_today_is_the_default_and_the_last_day_counts():
    dated = {"1.md": ("1", "2020-01-01"), "2.md": ("1.9", "2021-01-01"), "3.md": ("1.10", "2021-01-01")}
    files = {name: policy("Leave is long.", id="a", version=v, effective=day) for name, (v, day) in dated.items()}
    files["4.md"] = policy("Leave is long.", id="A", effective="2990-01-01", expires="2990-12-31")
    indexed(files)
    cited = [ask("Is leave long?", as_of=day)["citations"] for day in (None, "2020-12-31", "2990-12-31", "2991-01-01")]
    assert [[each["document"] for each in own] for own in cited] == [["3.md"], ["1.md"], ["4.md"], []]


@pytest.mark.parametrize(
    "files",
    [
        *(
            {"pay.md": f"{top}\nPay is secret."}
            for top in (
                "---\ngroups:\n---",
                "---\ngroups: []\n---",
                "---\ngroups: [hr\n---",
                "---\ngroups:hr\n---",
                "---\ngroups: {hr: read}\n---",
                "---\ngroups: [[hr]]\n---",
                "---\ngroups: hr\nGroups: everyone\n---",
                "---\ngrups: hr\n---",
                "---\nallowed_groups: hr\n---",
                "---\naccess: hr\n---",
                "---\nmeta:\n  groups: hr\n---",
                "---\nmeta: {groups: hr}\n---",
                "---\ntitle: Pay\n  groups: hr\n---",
                "---\ngroups: hr",
                "+++\ngroups = ['hr']\n+++",
                "---\ngroups: [CN=HR,DC=acme]\n---",
                "---\naccessLevel: hr\n---",
                "---\nvisible: false\n---",
                "---\nmeta: {visible_to: hr}\n---",
            )
        ),
        {"pay.jsonl": '{"_id": 1, "text": "Pay is secret.", "groups": null}'},
        {"pay.jsonl": '{"_id": 1, "text": "Pay is secret.", "Metadata": [{"groups": "hr"}]}'},
        {"pay.jsonl": '{"_id": 1, "text": "Pay is secret.", "metadata": "{\\"groups\\": \\"hr\\"}"}'},
        {"pay/a.md": "Pay is secret.", "pay/folder.yaml": "groups: hr"},
        {"pay/a.md": "Pay is secret.", "pay/_folder.yaml": "grups: hr"},
        {"pay.pdf": pdf("Pay is secret."), "pay.pdf.json": '{"a": 1, "groups": "hr"}'},
        {"pay.html": '<meta name="groups"><p>Pay is secret.'},
        {"pay.pdf": pdf("Pay is secret."), "pay 2024.yaml": "groups: hr"},
        {"1.md": policy("Pay is secret.", id="a", version=1, groups="hr"), "2.md": policy("Pay", id="a", version=2)},
    ],
    ids=range(28),
)
def test_doubtful_access_is_refused(files):
    with pytest.raises(UserError, match=r"pay|2\.md"):
        indexed(files)
    assert not Path("index/index.sqlite").exists()


@pytest.mark.parametrize(
    ("top", "ours", "theirs"),
    [
        (policy("", groups='["Managers, Canada"]'), ["Managers, Canada"], ["Interns, Canada", "Canada"]),
        (policy("", groups="CN=HR,DC=acme"), "x; cn=hr,dc=acme", "CN=Interns,DC=acme"),
        ('<meta property="groups" content="hr">\n', "x,hr", "x"),
    ],
)
def test_a_name_counts_only_whole(top, ours, theirs):
    indexed({"pay.md": f"{top}\nPay is secret."})
    assert [ask("Is pay secret?", groups=own)["abstained"] for own in (ours, theirs)] == [False, True]


def test_losing_its_groups_does_not_open_a_document():
    indexed({"pay.pdf": pdf("Pay is secret."), "pay.yaml": "groups: hr"})
    assert jaxformer.rag.index("docs/*.pdf", "index")["changed"] == []
    Path("docs/pay.yaml").unlink()
    with pytest.raises(UserError, match="had groups, and now names none"):
        indexed({})
    assert ask("Is pay secret?")["abstained"]


def test_default_groups_close_what_names_none_and_a_question_cannot_open_it():
    indexed({"pay.md": "Pay is secret."}, {"rag.default_groups": ["staff"]})
    assert [ask("Is pay secret?", groups=own)["abstained"] for own in (None, "", "*", "Staff")] == [1, 1, 1, 0]
    with pytest.raises(UserError, match="belongs to the index"):
        ask("Is pay secret?", overrides={"rag.default_groups": ["everyone"]})


def test_an_open_assistant_follows_a_withdrawal():
    indexed({"pay.md": "Pay is secret."})
    assistant = jaxformer.rag.Assistant("index")
    assert not assistant.ask("Is pay secret?")["abstained"]
    indexed({"pay.md": policy("Pay is secret.", groups="hr")})
    assert assistant.ask("Is pay secret?")["abstained"]


def test_metadata_filters():
    indexed({f"{land}.md": policy("Leave is long.", Region=f"[{land}, World]") for land in ("CA", "US")})
    wanted = (["region=us"], ["region=mars"], ["region=world", "title=ca"], ["region=mars", "region=us"])
    cited = [ask("Is leave long?", overrides={"rag.where": own})["citations"] for own in wanted]
    assert [[each["document"] for each in own] for own in cited] == [["US.md"], [], ["CA.md"], ["US.md"]]
    with pytest.raises(UserError, match=r"Did you mean region\? They have: document, id, region, title\."):
        ask("Is leave long?", overrides={"rag.where": ["regoin=us"]})
