"""Word, Excel and CSV files, and files that cannot be read."""

import datetime
import io
import zipfile

import docx
import pytest
from docx.opc.constants import CONTENT_TYPE, RELATIONSHIP_TYPE
from docx.opc.packuri import PackURI
from docx.opc.part import Part
from docx.oxml.ns import nsdecls
from openpyxl.cell.rich_text import CellRichText, InlineFont, TextBlock
from openpyxl.comments import Comment
from openpyxl.styles import Font
from policies import ask, excel, indexed, pdf, saved, word

from jaxformer.rag import documents, grids, markup, office, sources
from jaxformer.rag.excel import formatted, of_excel
from jaxformer.rag.word import of_word

ROWS = [["City", "Hotel"], ["Paris", "180"], ["Rome, Italy", "150"]]
RATES = ["City: Paris; Hotel: 180", "City: Rome, Italy; Hotel: 150"]


def said(outline):
    return [each.said for section in outline.sections for each in section.sentences]


def run(text, font=""):
    return f'<w:r><w:rPr>{font}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def edited(content, name, change):
    with zipfile.ZipFile(io.BytesIO(content)) as old, zipfile.ZipFile(out := io.BytesIO(), "w", 8) as new:
        for each in old.namelist():
            new.writestr(each, change(old.read(each)) if each == name else old.read(each))
    return out.getvalue()


def test_word_is_read_as_the_same_markdown():
    ours = of_word(
        word(
            ("Travel", "Title"),
            ("Costs", "Heading 1"),
            ("Hotels", "Heading 2"),
            ROWS,
            "We never pay for:",
            ("Taxis", "List Bullet"),
            "Ask first. Then book.",
        )
    )
    table = "| City | Hotel |\n|-|-|\n| Paris | 180 |\n| Rome, Italy | 150 |"
    theirs = markup.of_markdown(
        f"# Travel\n## Costs\n### Hotels\n{table}\n\nWe never pay for:\n- Taxis\n\nAsk first. Then book."
    )
    assert (ours.title, said(ours)) == (theirs.title, said(theirs))
    assert [each.name for each in ours.sections] == [each.name for each in theirs.sections]


def test_word_quotes_nothing_unseen():
    fonts = ("<w:vanish/>", "<w:strike/>", '<w:rStyle w:val="Child"/>', '<w:color w:val="FFFFFF"/>')
    unseen = "".join(run("Secret. ", font) for font in fonts) + f"<w:moveFrom>{run('Secret.')}</w:moveFrom>"
    unseen += "<w:del><w:r><w:delText>Secret.</w:delText></w:r></w:del><w:r><w:instrText>Secret</w:instrText></w:r>"
    seen = f"<w:ins>{run('25')}</w:ins>" + run(" days", '<w:rStyle w:val="Child"/><w:vanish w:val="0"/>')
    row = f"<w:tr><w:trPr><w:del/></w:trPr><w:tc><w:p>{run('Secret')}</w:p></w:tc></w:tr>"
    box = f"<w:r><w:pict><w:txbxContent><w:p>{run('Boxed.')}</w:p></w:txbxContent></w:pict></w:r>"
    blocks = f"<w:p>{run('Leave is ')}{unseen}{seen}{box}</w:p>", f"<w:tbl>{row}</w:tbl>"
    document = docx.Document(io.BytesIO(word(*blocks)))
    document.styles.add_style("Parent", 2).font.hidden = True
    document.styles.add_style("Child", 2).base_style = document.styles["Parent"]
    document.add_comment(document.paragraphs[0].runs[0], "Secret.")
    assert said(of_word(saved(document))) == ["Leave is 25 days", "Boxed."]


def test_merged_cells_keep_their_columns():
    rows = [["Grade", "Hotel", ""], ["", "Paris", "Rome"], ["A", "180", "150"], ["", "90", "80"]]
    expected = ["Grade: A; Hotel Paris: 180; Hotel Rome: 150", "Grade: A; Hotel Paris: 90; Hotel Rome: 80"]
    document = docx.Document(io.BytesIO(word(rows)))
    for first, last in (((0, 1), (0, 2)), ((0, 0), (1, 0)), ((2, 0), (3, 0))):
        document.tables[0].cell(*first).merge(document.tables[0].cell(*last))
    book = excel(rows, edit=lambda sheet: [sheet.merge_cells(each) for each in ("B1:C1", "A1:A2", "A3:A4")])
    assert said(of_word(saved(document))) == said(of_excel(book)) == expected


def test_excel_quotes_nothing_unseen():
    def hide(sheet):
        sheet.row_dimensions[3].hidden = True
        sheet.column_dimensions.group("B", "C", hidden=True)
        sheet["A2"].comment = Comment("Secret", "Ann")
        sheet["A4"] = CellRichText("Rome, Italy", TextBlock(InlineFont(strike=True), "Secret"))
        sheet["E2"].font, sheet["F2"].font, sheet["G2"].number_format = Font(strike=True), Font(color="FFFFFF"), ";;;"
        sheet["XFD1048576"].font = Font(bold=True)
        for state in ("hidden", "veryHidden"):
            other = sheet.parent.create_sheet(f"Confidential {state}")
            other["A1"], other.sheet_state = "Secret", state

    rows = [
        ["City", "Secret", "Secret", "Hotel"],
        ["Paris", 1, 1, 180, *["Secret"] * 3],
        ["Secret"] * 4,
        ["", 1, 1, 150],
    ]
    outline = of_excel(excel(rows, "Rates", hide))
    assert (said(outline), outline.sheets, outline.sections[-1].name) == (RATES, ["Rates"], "Rates")
    assert "Secret" not in repr(outline)


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.1 + 0.2, "General", "0.3"),
        (0.075, "0.0%", "7.5%"),
        (1234.5, '"$"#,##0.00', "$1,234.50"),
        (2.5, "0", "3"),
        (-1200, '_("$"* #,##0_);_("$"* \\(#,##0\\);_("$"* "-"??_);_(@_)', "$(1,200)"),
        (-5, "0;[Red]0", "-5"),
        (45, "#,##0.00\\ [$€-407]", "45.00 €"),
        (25, '0 "days"', "25 days"),
        (90000, '0,"k"', "90k"),
        (501, "00000", "00501"),
        (1.5, "# ?/?", "1.5"),
        (datetime.datetime(2025, 3, 4), "mm-dd-yy", "2025-03-04"),
        (datetime.time(9, 30), "h:mm", "09:30"),
    ],
)
def test_a_figure_has_the_unit_and_the_rounding_that_excel_shows(value, number_format, shown):
    assert formatted(value, number_format) == shown


@pytest.mark.parametrize(
    "text",
    [
        'City,Hotel\nParis,180\n"Rome, Italy",150',
        "City;Hotel\n\nParis;180\n;\nRome, Italy;150\n",
        "City\tHotel\t\nParis\t180\t\nRome, Italy\t150\t\n",
        "sep=|\nCity|Hotel\nParis|180\nRome, Italy|150",
    ],
)
def test_csv_as_people_save_it(text):
    assert said(grids.of_csv(text)) == RATES


def test_a_sheet_with_a_title_and_several_tables():
    rows = [["Owner:", "Ann"], [], ["Staff"], *ROWS, [], ["Contractors"], ["Meal", "Limit"], ["Lunch", 12]]
    expected = [
        "Owner: Ann",
        "Staff",
        *(f"Staff: {x}" for x in RATES),
        "Contractors",
        "Contractors: Meal: Lunch; Limit: 12",
    ]
    assert said(of_excel(excel(rows))) == expected


def test_csv_with_two_header_rows_and_subheadings():
    assert said(grids.of_csv("Grade,Hotel,\n,Paris,Rome\nA,180,150")) == ["Grade: A; Hotel Paris: 180; Hotel Rome: 150"]
    assert said(grids.of_csv("Meal,Limit\nStaff,\nLunch,12\nContractors,\nLunch,9"))[1::2] == [
        "Staff: Meal: Lunch; Limit: 12",
        "Contractors: Meal: Lunch; Limit: 9",
    ]
    assert said(grids.of_csv("Meal,Limit\nLunch,12\nTea,\nDinner,30"))[-1] == "Meal: Dinner; Limit: 30"


def test_a_footnote_is_read_after_its_paragraph_unless_its_mark_was_deleted():
    def mark(number):
        return f'<w:r><w:footnoteReference w:id="{number}"/></w:r>'

    document = docx.Document(
        io.BytesIO(word(f"<w:p>{run('It is $500.')}{mark(1)}<w:del>{mark(2)}</w:del></w:p>", "End."))
    )
    notes = "".join(
        f'<w:footnote w:id="{n}"><w:p>{run(x)}</w:p></w:footnote>' for n, x in ((1, "Net."), (2, "Secret."))
    )
    xml = f"<w:footnotes {nsdecls('w')}>{notes}</w:footnotes>".encode()
    part = Part(PackURI("/word/footnotes.xml"), CONTENT_TYPE.WML_FOOTNOTES, xml, document.part.package)
    document.part.relate_to(part, RELATIONSHIP_TYPE.FOOTNOTES)
    assert said(of_word(saved(document))) == ["It is $500.", "Net.", "End."]


def test_a_file_that_cannot_be_read_is_named_and_loses_nothing_else(monkeypatch):
    monkeypatch.setattr(sources, "MAX_BYTES", 10**6)
    monkeypatch.setattr(documents, "MAX_TEXT", 10**5)
    monkeypatch.setattr(office, "MAX_XML", 2 * 10**6)
    sheet = "xl/worksheets/sheet1.xml"
    merged = b'</sheetData><mergeCells><mergeCell ref="A1:XFD1048576"/></mergeCells>'
    bad = {
        "torn.docx": (word("Text.")[:5000], "as a Word file"),
        "empty.xlsx": (b"", "as an Excel file"),
        "other.docx": (excel(ROWS), "as a Word file"),
        "cut.xlsx": (edited(excel(ROWS), sheet, lambda xml: xml[:-200]), "as an Excel file"),
        "locked.docx": (b"\xd0\xcf\x11\xe0" + bytes(600), "password"),
        "locked.pdf": (pdf("Text.", password="x"), "password"),
        "torn.pdf": (b"%PDF-1.4 torn", "as a PDF"),
        "packed.xlsx": (edited(excel(ROWS), sheet, lambda xml: xml + b" " * 2 * 10**6), "limit of 2,000,000 bytes"),
        "merged.xlsx": (edited(excel(ROWS), sheet, lambda xml: xml.replace(b"</sheetData>", merged)), "200,000 cells"),
        "large.pdf": (bytes(10**6 + 1), "larger than the limit"),
        "long.txt": ("a" * (10**5 + 1), "longer than the limit"),
        "quote.csv": ('a,b\n"c,d\ne,f', "line 3 is not CSV"),
        "comma.csv": ("a,b\nc,1,500", "3 cells"),
        "latin.md": (b"caf\xe9", "line 1 is not valid UTF-8"),
        "deep.html": ("<div>" * 300, "nests deeper"),
        "deep.md": (">" * 101 + " Lost.", "nests deeper"),
    }
    result = indexed({name: content for name, (content, _) in bad.items()} | {"a.md": "Parking is free."})
    causes = {each["document"]: each["cause"] for each in result["held_back"] if each["kind"] == "unreadable"}
    assert {name: causes.get(name) for name, (_, cause) in bad.items() if cause not in causes.get(name, "")} == {}
    assert (result["documents"], ask("Is parking free?")["abstained"]) == (1, False)
