"""Markdown, HTML and plain text, as metadata and sections of sentences."""

import contextlib
import html
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from jaxformer.core.errors import UserError, from_extra
from jaxformer.data.passages import sentence_spans
from jaxformer.rag.metadata import Pairs, front_matter

MAX_NESTING, MAX_MARKDOWN_NESTING = 200, 100
OPENING_LINES, OPENING_ROWS = 12, 20
_BLOCKS = "article blockquote br caption dd details div dt h1 h2 h3 h4 h5 h6 li main p pre section summary tr".split()
_UNSEEN = "script, style, head, title, template, nav, noscript, iframe, del, s, strike, [hidden], dialog:not([open])"
_HIDING = re.compile(
    r"display\s*:\s*none|visibility\s*:\s*(?:hidden|collapse)|mso-hide\s*:\s*all|line-through"
    r"|(?<![\w-])(?:opacity|font-size)\s*:\s*0(?:\.0*)?(?![\d.])|(?<![\w-])color\s*:\s*transparent"
    r"|(?<![\w-])(?:left|top|text-indent)\s*:\s*-\d{4}",
    re.IGNORECASE,
)
_MARGINS = "body > header, footer, [class*=watermark i], [id*=watermark i], [class*=banner i], [role=alert]"
_COMMENT, _TAG = re.compile(r"<!--.*?(?:-->|\Z)", re.DOTALL), re.compile(r"<(/?)([a-zA-Z]\w*+)([^<>]*)>")


class Unreadable(UserError):
    """A file is damaged, protected or too large. The others are indexed without it."""


class Sentence(NamedTuple):
    text: str  # What models read, and what an answer says.
    quote: str  # As the source spells it, with Markdown's marks.
    lead: str = ""  # What introduces its list. "Taxis" means one thing after "We pay for:" and another after "Never:".

    @property
    def said(self) -> str:
        return f"{self.lead} {self.text}".lstrip()


@dataclass
class Section:
    name: str
    page: int | None = None
    sentences: list[Sentence] = field(default_factory=list)


@dataclass
class Outline:
    pairs: Pairs = field(default_factory=list)
    title: str = ""
    sections: list[Section] = field(default_factory=lambda: [Section("")])
    # Where a document may mark itself as restricted or out of date:
    properties: Pairs = field(default_factory=list)  # Programs add these, so they are not held to the rules of `pairs`.
    margins: list[str] = field(default_factory=list)  # Headers, footers and watermarks.
    sheets: list[str] = field(default_factory=list)
    openings: list[list[str]] = field(default_factory=lambda: [[]])  # The first lines, of each sheet if it has some.
    opening_tables: list[list[list[str]]] = field(default_factory=list)  # The first rows of tables among those lines.
    last_line: str = ""
    _headings: dict[int, str] = field(default_factory=dict)
    _leads: dict[int, str] = field(default_factory=dict)

    def heading(self, level: int, text: str) -> None:
        """A first heading of the first level is the title, and no part of the sections' names."""
        self._leads = {}
        if level == 1 and not (self.title or self._headings):
            self.title = text
            return
        if text.isupper() or not self.openings[-1] or len(text.split()) > 1:  # Not "Confidential" as one of the levels.
            self._note(text)
        self._headings = {above: name for above, name in self._headings.items() if above < level} | {level: text}
        self.sections.append(Section(" > ".join(self._headings.values())))

    def paragraph(self, source: str, depth: int = 0, plain: Callable[[str], str] = str) -> None:
        """`depth` counts the lists that it is in."""
        self._leads = {above: lead for above, lead in self._leads.items() if above < depth}
        lead, sentences = " ".join(self._leads.values()), self.sections[-1].sentences
        if len(self.openings[-1]) < OPENING_LINES and (not depth or (":" in source and not lead)):
            self._note(*map(plain, _lines(source)))
        self.last_line = "" if depth else source
        for start, stop in sentence_spans(source):
            self.sentence(plain(source[start:stop]), source[start:stop], lead)
        if sentences and sentences[-1].text.endswith(":"):
            self._leads[depth] = sentences[-1].text

    def _note(self, *lines: str) -> None:
        self.openings[-1] += [line for line in lines if line.strip()][: OPENING_LINES - len(self.openings[-1])]

    def sentence(self, text: str, quote: str, lead: str = "") -> None:
        if re.search(r"\w", text):
            self.sections[-1].sentences.append(Sentence(" ".join(text.split()), quote.strip(), lead))

    def header(self, cells: list[str]) -> None:
        if len(self.openings[-1]) < OPENING_LINES:
            self.opening_tables.append([cells])

    def row(self, header: list[str], cells: list[str], quote: str, lead: str = "") -> None:
        """A row says nothing without its columns' names."""
        tables, self.last_line = self.opening_tables, ""
        if not tables or tables[-1][0] != header:
            self.header(header)
        if tables and tables[-1][0] == header and len(tables[-1]) < OPENING_ROWS:
            tables[-1].append(cells)
        named = zip(itertools.chain(header, itertools.repeat("")), cells, strict=False)
        said = "; ".join(f"{name}: {cell}" if name else cell for name, cell in named if cell)
        self.sentence(said.replace(":; ", ": "), quote, lead)


def _lines(source: str) -> list[str]:
    """A paragraph's first lines. One that starts in lower case goes on with the last."""
    return [" ".join(line.split("\n")) for line in re.split(r"\n(?![ \t]*[a-z])", source[:4000])[:OPENING_LINES]]


def of_text(text: str) -> Outline:
    pairs, body = front_matter(text)
    outline = Outline(pairs)
    add_paragraphs(outline, body)
    return outline


def add_paragraphs(outline: Outline, text: str) -> None:
    for paragraph in re.split(r"\n\s*\n|\n(?=[ \t]*[-*\u2022] )", text):
        outline.paragraph(paragraph, bool(re.match(r"\s*([-*\u2022]|\d+[.)]) ", paragraph)))


@cache
def _markdown() -> Any:
    parser = from_extra("markdown_it", "rag").MarkdownIt("commonmark", {"maxNesting": MAX_MARKDOWN_NESTING + 1})
    return parser.enable(["table", "strikethrough"])


def of_markdown(text: str) -> Outline:
    pairs, body = front_matter(text)
    outline = Outline(pairs + (_meta_tags(_soup(body)) if "<meta" in body.lower() else []))
    body = _without_hidden_blocks(_with_styles_applied(body))
    lines, links, depth = body.split("\n"), dict[str, Any](), 0
    tokens, header, cells, row = _markdown().parse(body, links), list[str](), list[str](), ""
    # Past it, the parser drops text without a word.
    if any(token.level >= MAX_MARKDOWN_NESTING and token.nesting > 0 for token in tokens):
        raise Unreadable(f"its Markdown nests deeper than the limit of {MAX_MARKDOWN_NESTING} levels.")

    def plain(source: str) -> str:
        page = _markdown().renderInline(source, links)
        shown = " ".join(text for _, text in _runs(_soup(page))) if "<" in page else html.unescape(page)
        return shown.replace("**", "").strip("_* ")  # Emphasis across sentences leaves half of its marks in each.

    for before, token in itertools.pairwise(tokens[:1] + tokens):
        if token.type == "inline" and before.type == "heading_open":
            outline.heading(int(before.tag[1]), plain(token.content))
        elif token.type == "inline" and before.type in ("th_open", "td_open"):
            cells.append(plain(token.content))
        elif any(each.type in ("html_inline", "s_open") for each in token.children or ()):
            outline.paragraph(plain(token.content), depth)  # What it hides or strikes out may reach across sentences.
        elif token.type == "inline":
            outline.paragraph(token.content, depth, plain)
        elif token.tag == "li":
            depth += token.nesting
        elif token.type == "tr_open" and token.map:
            cells, row = [], lines[token.map[0]]
        elif token.type == "tr_close" and before.type == "th_close":
            outline.header(header := cells)
        elif token.type == "tr_close":
            # The line may hold what is hidden or struck out, or more cells than the table shows.
            is_shown = not re.search("<|~~", row) and len(re.findall(r"(?<!\\)\|", row.strip(" >|"))) < len(cells)
            outline.row(header, cells, row if is_shown else f"| {' | '.join(cells)} |")
        elif token.type == "html_block":
            _add_html(outline, _soup(token.content))
        elif token.type in ("fence", "code_block"):
            add_paragraphs(outline, token.content)
    return outline


def _hiding_selectors(text: str) -> list[str]:
    """Those by which the page's own style sheets hide something. Rules for other media, such as print, are left out."""
    sheets = " ".join(re.findall(r"(?is)<style\b[^<>]*>([^<]*)", text))
    selectors, within, start = [], list[str](), 0
    css = re.sub(r"(?s)/\*.*?(?:\*/|\Z)", " ", sheets)
    for brace in re.finditer("[{}]", css):
        before, start = css[start : brace.start()], brace.end()
        if brace[0] == "{":
            within.append(before.rpartition(";")[2].strip())
        elif within:
            selector = within.pop()
            if _HIDING.search(before) and all(re.fullmatch(r"@media\s+(screen|all)", each) for each in within):
                selectors += selector.split(",")
    return selectors


def _selected(soup: Any, selectors: list[str]) -> Iterator[Any]:
    for selector in selectors:
        # Such as ::before, which is no element.
        with contextlib.suppress(NotImplementedError, from_extra("soupsieve", "rag").SelectorSyntaxError):
            yield from soup.select(selector)


def _with_styles_applied(body: str) -> str:
    """Markdown is read a block at a time, so each tag that a style sheet hides has to say so itself."""
    if not (selectors := _hiding_selectors(body)):
        return body
    numbered = _TAG.sub(lambda tag: tag[0] if tag[1] else f'<{tag[2]} data-at="{tag.start()}"{tag[3]}>', body)
    hidden = {tag.get("data-at") for tag in _selected(_soup(numbered), selectors)}
    return _TAG.sub(lambda tag: f"<{tag[2]} hidden{tag[3]}>" if str(tag.start()) in hidden else tag[0], body)


def _without_hidden_blocks(body: str) -> str:
    """Cuts hidden elements that reach across blocks. Markdown ends one at a blank line, and a browser hides on."""
    if "<" not in body:
        return body
    lines = body.split("\n")
    for token in _markdown().parse(body):
        if token.type in ("fence", "code_block"):
            lines[slice(*token.map)] = [" " * len(line) for line in lines[slice(*token.map)]]
    outside_code = re.sub(r"`[^`\n]+`", lambda code: " " * len(code[0]), "\n".join(lines))
    kept, position = [], 0
    for start, stop in sorted(_hidden_spans(outside_code)):
        if stop > position and re.search(r"\n[ \t>]*(?:\n|[-*+#|]|\d+[.)] )", body[start:stop]):
            kept.append(body[position:start])
            position = stop
    return "\n\n".join([*kept, body[position:]])


def _hidden_spans(text: str) -> Iterator[tuple[int, int]]:
    closed = text.rfind("-->") + 3
    yield from (comment.span() for comment in _COMMENT.finditer(text, 0, closed))
    text = _COMMENT.sub(lambda comment: " " * len(comment[0]), text[:closed]) + text[closed:]
    unclosed = defaultdict[str, list[int | None]](list)  # By name, where each hidden one starts.
    for tag in _TAG.finditer(text):
        name, attributes = tag[2].lower(), re.sub(r""""[^"]*"|'[^']*'""", "", tag[3]).lower().replace("=", " ").split()
        if not tag[1]:
            hides = name in _UNSEEN.split(", ") or "hidden" in attributes or _HIDING.search(tag[3])
            unclosed[name].append(tag.start() if hides else None)
        elif unclosed[name] and (start := unclosed[name].pop()) is not None:
            yield start, tag.end()
    # Other tags may need no closing, or be meant as words.
    yield from ((start, len(text)) for name in ("div", "section") for start in unclosed[name] if start is not None)


def _soup(text: str) -> Any:
    soup = from_extra("bs4", "rag").BeautifulSoup(text + "<p></p>", "lxml")  # Or it warns of text like a file's name.
    # A little deeper, the parser drops the rest without a word.
    if any(next(itertools.islice(tag.parents, MAX_NESTING, None), None) for tag in soup.find_all(True)):
        raise Unreadable(f"its HTML nests deeper than the limit of {MAX_NESTING} levels.")
    return soup


def _meta_tags(soup: Any) -> Pairs:
    named = soup.select("meta[name], meta[property]")
    return [(tag.get("name") or tag.get("property", ""), tag.get("content", "")) for tag in named]


def of_html(text: str) -> Outline:
    pairs, body = front_matter(text)
    soup = _soup(body)
    outline, title = Outline(pairs + _meta_tags(soup)), soup.title and " ".join(soup.title.get_text().split())
    for tag in list(_selected(soup, _hiding_selectors(body))):
        tag.extract()
    _add_html(outline, soup)
    outline.properties.append(("heading", outline.title))
    outline.title = title or outline.title
    return outline


def _add_html(outline: Outline, soup: Any) -> None:
    header, table, rows = list[str](), None, dict[int, list[str]]()
    for block, text in _runs(soup):
        if block.name == "tr":
            if block.find_parent("table") is not table:
                header, rows = [], _cells(table := block.find_parent("table"))
            if block.find("td") and not block.find_parent("thead"):
                outline.row(header, rows.get(id(block), [text]), text)
            else:
                outline.header(header := rows.get(id(block), []))
        elif re.fullmatch("h[1-6]", block.name):
            outline.heading(int(block.name[1]), text)
        else:
            outline.paragraph(text, len(block.find_parents(["ul", "ol"])))
    outline.margins += [line for tag in soup.select(_MARGINS) for line in tag.stripped_strings]


def _cells(table: Any) -> dict[int, list[str]]:
    """By each row's identity. A cell that spans several stands in each, so that the others keep their columns."""
    rows = [each for each in (table.find_all("tr") if table else ()) if each.find_parent("table") is table]
    grid: list[dict[int, str]] = [{} for _ in rows]
    for place, row in enumerate(rows):
        for cell in row.find_all(["td", "th"], recursive=False):
            first = next(column for column in itertools.count() if column not in grid[place])
            down, across = (re.match(r"\s*([1-9]\d{0,2})", cell.get(name, "")) for name in ("rowspan", "colspan"))
            columns = range(first, first + (int(across[1]) if across else 1))
            for cells in grid[place : place + (int(down[1]) if down else 1)]:
                cells |= dict.fromkeys(columns, " ".join(cell.get_text().split()))
    return {
        id(row): [cells.get(column, "") for column in range(max(cells, default=-1) + 1)]
        for row, cells in zip(rows, grid, strict=True)
    }


def _runs(soup: Any) -> Iterator[tuple[Any, str]]:
    """Each stretch of text that a browser shows within one block. A table's row is one, whatever its cells hold."""
    for tag in (*soup.select(_UNSEEN), *soup.find_all(style=_HIDING)):
        tag.extract()
    for tag in soup.find_all([*_BLOCKS, "td", "th", "sup"]):
        tag.insert(0, "^" if tag.name == "sup" else " ")  # Or $500 with footnote 1 would be $5001.
    blocks = [name for name in _BLOCKS if name != "br"]
    placed = ((each.find_parent("tr") or each.find_parent(blocks) or soup, each) for each in soup.strings)
    for _, run in itertools.groupby(placed, key=lambda pair: id(pair[0])):
        owners, strings = zip(*run, strict=True)
        if text := " ".join("".join(strings).split()):
            yield owners[0], text
