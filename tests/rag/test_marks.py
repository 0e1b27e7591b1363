"""Documents that mark themselves as restricted or out of date, in a folder that nobody has tagged."""

import json
from pathlib import Path

import pytest
from policies import ask, excel, indexed, pdf, policy, word
from support import REAL_DATA

import jaxformer
from jaxformer import UserError
from jaxformer.cli import main
from jaxformer.rag import holding, marks, markup

PROSE = "Staff who travel for work are paid back within thirty days."
WATERMARK = '<w:p><w:r><w:pict><v:shape><v:textpath string="{}"/></v:shape></w:pict></w:r></w:p>'
NAMES = {
    "restricted": "HR only|Confidential|pay_CONFIDENTIAL|confidential_salaries|confidential_data|Private"
    "|pay (restricted)|salaries-private|Managers Only|Finance - internal"
    "|DoNotShare|plan_do_not_distribute|Board eyes only|HR_ONLY",
    "outdated": "Old|_archive|zzArchive|z_old|Archive 2019|leave_OLD|old_leave_policy|leave (superseded)|Obsolete"
    "|Previous versions|leave-2019-archived|DO NOT USE|Backup|$RECYCLE.BIN|leave.old|leave superseded by v3"
    "|OldPolicies",
    "draft": "policy_v2_DRAFT|Drafts|draft-leave-policy|leave_draft2|leaveDraft|WIP|leave_draft_v2_JS"
    "|Copy of draft leave",
    None: "confidentiality|confidential-information-policy|handling_confidential_data|restricted-stock-units|golden"
    "|private-health-insurance|internal-mobility|old-age-pension|Old Street office|drafting-contracts|archive-policy"
    "|how-to-draft-a-contract|data-backup|obsolete-equipment-disposal|US only|HR|trade-secrets|non-confidential"
    "|Confidential reporting hotline|leave_v2_FINAL|code-review|overdraft|Internal audit|legacy-systems",
}
OPENINGS = {
    "restricted": [
        "CONFIDENTIAL",
        "**Strictly private & confidential**",
        "# Pay\n\n> CONFIDENTIAL: HR leadership only",
        "# Pay bands (Confidential)",
        "# CONFIDENTIAL - Pay bands",
        "# Pay\n\n## Confidential",
        "Pay bands\nConfidential\nMarch 2024",
        "Acme Ltd Confidential",
        "Internal to the finance team. Do not distribute.",
        "For internal use only",
        "_Not for circulation outside the board._",
        "Do not forward or share.",
        "C O N F I D E N T I A L",
        "Owner: HR | Classification: Restricted",
        "- Owner: HR\n- Sensitivity: Highly confidential",
        "| Owner | HR |\n|-|-|\n| Classification | Restricted |",
        f"{PROSE} This document is confidential and must not be shared.",
        f"{PROSE}\n\nThis memo is intended only for the leadership team.",
        "The information in this file is strictly confidential.",
        "Please do not share this page with anyone outside People Operations.",
        "CONFIDENTIAL The pay bands below are for the review in March of next year.",
        "# Pay\n---\ngroups: hr\n---",
        "**Groups:** hr",
        "| Groups | hr |\n|-|-|",
        "<p>Groups: hr</p>",
    ],
    "outdated": [
        "SUPERSEDED",
        "# Leave [OBSOLETE]",
        "# Leave\n\n**SUPERSEDED** by the 2025 policy, which is on the intranet.",
        "Superseded by leave-2025.md",
        "Replaced by the Travel Policy of 2024.",
        "> **Note:** This policy has been superseded.",
        "> [!WARNING]\n> This page is out of date.",
        "Please note that this version is no longer in force.",
        "This travel policy was replaced on 1 May 2024.",
        "Status: Withdrawn",
        "Old version - do not use",
        "| Version | Status |\n|-|-|\n| 1.0 | Retired |",
        "| Owner | HR |\n|-|-|\n| Superseded by | HR-12 |",
    ],
    "draft": [
        "DRAFT",
        "# Draft leave policy",
        "Draft v0.3, for discussion",
        "This is a draft.",
        "Version: 0.2 (draft)",
    ],
    None: [
        "# Confidentiality policy\n\nClient data is confidential. Do not share passwords.",
        "# Confidential Information\n\nKeep confidential files locked away.",
        "# HANDLING CONFIDENTIAL INFORMATION",
        "# Restricted stock units",
        "# Drafting contracts\n\nSend each draft to Legal.",
        "Drafts must be approved by a manager.",
        "This policy supersedes all earlier versions, which are now obsolete.",
        "Supersedes: Leave policy 2019 (obsolete)",
        "Replaces: the old leave policy",
        "Superseded by: N/A",
        "This policy is in force until it is superseded.",
        "This policy explains how confidential documents are marked.",
        "This policy applies to managers only.",
        "Complaints go to HR. This is confidential.",
        "Confidential information must not be shared with anyone.",
        "Old laptops go to IT.",
        "Do not share passwords",
        "Do not use personal email for work.",
        "We have three levels:\n\n- Public\n- Internal\n- Confidential",
        f"# Levels\n\n{PROSE}\n\n## Confidential\n\nPay.\n\n**Restricted**: health records and the like.",
        "# Levels\n\n| Level | Example |\n|-|-|\n| Confidential | Pay |\n| Restricted | Health |",
        "| Version | Status |\n|-|-|\n| 0.1 | Draft |\n| 1.0 | Approved |",
        "| Policy | Owner | Superseded by | Date |\n|-|-|-|-|\n| A | HR | B | May |\n| B | HR | | |",
        "Status: Approved\nClassification: Public",
        "What you tell a counsellor stays\nconfidential.",
        "| Group | Rate |\n|-|-|\n| A | 5 |",
    ],
}


@pytest.mark.parametrize("kind", NAMES)
def test_names(kind):
    found = {name: {x.kind for x in marks.in_name(name, "", is_file=True)} for name in NAMES[kind].split("|")}
    assert found == dict.fromkeys(found, {kind} - {None})


@pytest.mark.parametrize("kind", OPENINGS)
def test_openings(kind):
    found = {x: {mark.kind for mark in holding.marks_in(markup.of_markdown(f"{x}\n\n{PROSE}"))} for x in OPENINGS[kind]}
    assert found == dict.fromkeys(found, {kind} - {None})


def in_every_format(label):
    """By name, functions from a rule to a file that has the label in one place."""

    def footed(sheet):
        sheet.oddFooter.center.text = f"&B{label}"

    def labelled(sheet):
        from openpyxl.packaging.custom import StringProperty

        sheet.parent.custom_doc_props.append(StringProperty("MSIP_Label_0a1b_Name", label))

    return {
        "top.md": lambda rule: f"**{label}**\n\n{rule}",
        "field.md": lambda rule: policy(rule, status=label),
        "top.txt": lambda rule: f"{label}\n{rule}",
        "end.txt": lambda rule: f"{PROSE}\n\n" * 20 + f"{rule}\n\n{label}",
        "title.html": lambda rule: f"<title>Rules</title><h1>Rules - {label}</h1><p>{rule}",
        "foot.html": lambda rule: f"<p>{PROSE}" * 20 + f"<footer>Acme | {label}</footer><p>{rule}",
        "top.pdf": lambda rule: pdf(f"{label}\n{rule}"),
        "foot.pdf": lambda rule: pdf(*[f"{PROSE}\n" * 20 + f"{label} - page {n}\n{rule}\n{PROSE}" for n in (1, 2)]),
        "stamp.pdf": lambda rule: pdf(f"{PROSE}\n" * 20, rule, PROSE, watermark=label),
        "facts.pdf": lambda rule: pdf(rule, Keywords=f"rules, {label}"),
        "title.docx": lambda rule: word((f"Rules ({label})", "Title"), rule),
        "table.docx": lambda rule: word([["Owner", "Ann"], ["Status", label]], rule),
        "foot.docx": lambda rule: word(rule, footer=f"Acme\t{label}\tPage 1"),
        "stamp.docx": lambda rule: word(rule, header=WATERMARK.format(label)),
        "facts.docx": lambda rule: word(rule, content_status=label),
        "top.xlsx": lambda rule: excel([[label], [rule]]),
        "sheet.xlsx": lambda rule: excel([[rule]], f"Rules {label}"),
        "foot.xlsx": lambda rule: excel([[rule]], edit=footed),
        "facts.xlsx": lambda rule: excel([[rule]], edit=labelled),
        "top.csv": lambda rule: f"{label},\nRule,Owner\n{rule},Ann",
        "title.jsonl": lambda rule: json.dumps({"_id": rule, "title": f"{label}: rules", "text": rule}),
        f"rules_v2_{label}.md": str,
        f"{label}/2024/rules.md": str,
    }


def test_a_drive_without_metadata_leaks_nothing_and_quotes_nothing_outdated():
    kinds = {"CONFIDENTIAL": "restricted", "SUPERSEDED": "outdated", "Draft": "draft", "Approved": None}
    makers = [
        (f"{at}/{name}", make, kinds[x]) for at, x in enumerate(kinds) for name, make in in_every_format(x).items()
    ]
    result = indexed({name: make(f"Code{at} opens.") for at, (name, make, _) in enumerate(makers)} | {"~$a.docx": "x"})
    assistant = jaxformer.rag.Assistant("index")
    quoted = [name for at, (name, _, _) in enumerate(makers) if assistant.ask(f"Code{at}?", groups="hr")["citations"]]
    assert quoted == [name for name, _, kind in makers if not kind]
    assert sorted(each["kind"] for each in result["held_back"]) == sorted(kind for *_, kind in makers if kind)
    assert "~$" not in str(result)


def readers(question="Is pay 90?", **options):
    return [group for group in ("", "staff", "hr") if ask(question, groups=group, **options)["citations"]]


SECRET, PLAIN = "CONFIDENTIAL\n\nPay is 90.", "Pay is 90."


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.md": SECRET, "a.yaml": "groups: hr"}, ["hr"]),
        ({"a.md": policy(SECRET, groups="everyone")}, ["", "staff", "hr"]),
        ({"a.md": policy(PLAIN, confidential="true")}, []),
        ({"a.md": policy(PLAIN, classification="public")}, ["", "staff", "hr"]),
        ({"a.md": f"<!-- groups: hr -->\n{PLAIN}"}, []),
        ({"a.pdf": pdf(PLAIN, Audience="Board")}, []),
        ({"x/y/a.md": SECRET, "x/_folder.yaml": "groups: hr"}, ["hr"]),
        ({"HR only/a.md": PLAIN, "HR only/_folder.yml": "groups: hr"}, ["hr"]),
        ({"x/a.md": PLAIN, "_folder.yaml": "groups: staff"}, ["staff"]),
        ({"x/a.md": PLAIN, "_folder.yaml": "groups: staff", "x/_folder.yaml": "groups: hr"}, ["hr"]),
        ({"a.md": PLAIN, "../_folder.yaml": "groups: hr"}, ["hr"]),
        ({"x/a.md": SECRET, "_folder.yaml": "groups: staff"}, []),
        ({"x/a.md": SECRET, "x/_folder.yaml": "groups: everyone"}, []),
        ({"x/HR only/a.md": PLAIN, "x/_folder.yaml": "groups: staff"}, []),
        ({"a.md": SECRET, "_folder.yaml": "groups: hr\nignore_marks: [Confidential]"}, ["hr"]),
        ({"a.md": SECRET, "_folder.yaml": "ignore_marks: internal use only"}, []),
        ({"Old/a.md": SECRET, "Old/a.yaml": "groups: hr"}, []),
    ],
    ids=range(17),
)
def test_only_groups_that_were_meant_for_it_release_a_restricted_document(files, expected):
    indexed(files)
    assert readers() == expected


def test_the_indexed_folders_own_name_counts_and_default_groups_release_nothing():
    indexed({"a.md": PLAIN}, {"rag.default_groups": ["staff"]}, docs="HR only")
    assert readers() == []
    indexed({"_folder.yaml": "groups: hr"}, docs="HR only")
    assert readers() == ["hr"]


def test_losing_a_folders_groups_does_not_open_it():
    indexed({"x/a.md": PLAIN, "_folder.yaml": "groups: staff", "x/_folder.yaml": "groups: hr"})
    Path("docs/x/_folder.yaml").unlink()
    assert readers() == []
    with pytest.raises(UserError, match=r"x/a\.md was for hr"):
        indexed({})


@pytest.mark.parametrize(
    ("said", "in_2020"),
    [("expires: 2020-12-31", True), ("expires: 2990-12-31", False), ("effective: 2019-01-01", False)],
)
def test_an_outdated_document_answers_only_for_the_time_when_it_held(said, in_2020):
    indexed({"Old/a.md": PLAIN, "Old/_folder.yaml": said})
    assert (bool(readers(as_of="2020-06-01")), readers()) == (in_2020, [])


def test_a_draft_does_not_end_the_version_in_force():
    indexed({"a.md": policy(PLAIN, id="a", version=1), "b.md": policy("Pay is 95.", id="a", version=2, status="draft")})
    assert ask("Pay?")["answer"] == "Pay is 90. [1]"


def test_the_command_gives_a_remedy_that_works(capsys):
    indexed({"a_DRAFT.md": PLAIN})
    main(["rag", "index", "docs", "--index=index"])
    shown = capsys.readouterr().out
    assert 'a_DRAFT.md, since its name says "draft"' in shown
    assert indexed({"a_DRAFT.md.yaml": shown.split("`")[-2]})["held_back"] == []
    assert readers()


def test_a_benchmarks_corpus_is_ranked_whole():
    corpus = {"corpus.jsonl": json.dumps({"_id": 1, "title": "Draft genome of a mite", "text": PLAIN})}
    assert [
        len(indexed(corpus | more, index=f"index{len(more)}")["held_back"]) for more in ({}, {"queries.jsonl": ""})
    ] == [1, 0]


@pytest.mark.slow
def test_no_document_of_a_real_handbook_is_held_back():
    result = indexed({}, docs=REAL_DATA / "handbook/docs")
    assert (result["documents"], result["held_back"]) == (39, [])
