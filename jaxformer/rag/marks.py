"""The words by which a document says that it is restricted, out of date or a draft. Only English ones are known.

A label ("CONFIDENTIAL", "Status: draft") or a statement about the document itself is a mark. The same word as a topic
("Handling confidential information") is none.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

RESTRICTED, OUTDATED, DRAFT, UNREADABLE = "restricted", "outdated", "draft", "unreadable"
MAX_LABEL = 240  # Characters of a line that may be a label.


class Mark(NamedTuple):
    kind: str
    words: str  # In lower case, as `ignore_marks` names them.
    place: str


_TEAM = (
    r"(?:hr|human resources|people (?:ops|operations)|managers?|management|leadership|leads|supervisors?|execs?"
    r"|executives?|board(?: members?)?|directors?|partners|legal|counsel|finance|payroll|accounting|admins?|security"
    r"|authori[sz]ed \w+|named recipients|(?:\w+ )?(?:team|department|dept|committee))"
)
_SPREAD = r"(?:distribute|share|forward|circulate|disclose|copy)"
# These say the same wherever they stand in a name or a label.
_PLAIN = {
    RESTRICTED: rf"(?<!non )(?<!not )confidential|top secret|eyes only|(?:do not|don't) {_SPREAD}|in confidence"
    r"|not (?:for|to be) (?:\w+ )?(?:distribut|circulat|shar|disclos|releas|publicat|forward)\w+|limited distribution"
    rf"|(?:internal|official)(?: use)? only|internal use|internal to (?:the )?{_TEAM}"
    rf"|{_TEAM} (?:use only|only|internal)|restricted (?:to|distribution|circulation)"
    r"|attorney client privileged|legally privileged",
    OUTDATED: r"super[sc]eded|obsolete|outdated|out of date|deprecated|archived|withdrawn|rescinded|repealed|old"
    r"|(?:do not|don't) use|no longer (?:in force|in effect|in use|valid|current|used|applies|applicable|maintained)"
    r"|replaced by|(?:previous|prior|earlier|former|past) (?:versions?|editions?|policies)|not in (?:use|force|effect)",
    DRAFT: r"drafts?|wip|not (?:yet )?approved|unapproved|(?:pending|awaiting) approval|work in progress",
}
# These have everyday uses too, as in "restricted stock", so they count only by themselves.
_ALONE = {
    RESTRICTED: r"restricted|private|internal|sensitive|secret|privileged|need to know|(?:staff|employees) only",
    OUTDATED: r"archives?|expired|retired|legacy|historical|replaced|revoked|cancell?ed|void|inactive|previous"
    r"|backups?|bak|trash|deleted(?: items)?|recycle(?: bin)?",
    DRAFT: r"proposed|(?:under|in|for) review|for (?:discussion|comment)|unpublished",
}
_AT_END = "restricted|private|internal|sensitive|archives?|expired|retired|legacy|bak|proposed"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_FILLER = re.compile(
    rf"\b(?:v?\d\w*|{_MONTH}|z+|v|version|rev|copy|page|of|as|on|in|for|and|only|strictly|highly|very|company|status"
    r"|final|first|second|working|document|files?|docs?|please|now)\b"
)
_TOPIC_AFTER = re.compile(
    r" (?:reporting|reports? line|hotline|helpline|counsell?ing|support|advice|waste|equipment|hardware|laptops?"
    r"|devices?|stock|inventory|software|age|street|town|a|an|the|your|beer)\b"
)
_MATERIAL = re.compile(r" (?:\w+ ){0,2}(?:information|info|data|documents?|records?|materials?|files?|e ?mails?)\b")
_ABOUT = re.compile(r"\b(?:polic|handl|procedure|agreement|guid|protect|training|retention|dispos|classif|standard)")
_TOPIC_BEFORE = re.compile(
    r"\b(?:to|a|an|of|about|with|years?|handling|protecting|keeping|sharing|writing|reviewing|managing|storing) $"
)
_DOCUMENT = (
    r"(?:document|policy|page|file|memo|version|edition|procedure|handbook|guide|guidance|guidelines?|standard|report"
    r"|(?:spread)?sheet|workbook|note|paper|plan|schedule|list|table|manual|draft|content)s?"
)
_START = r"(?:^|(?<=[.!:] ))(?:(?:please )?note(?: that|,)? )?"
_THIS = (
    rf"{_START}(?:the (?:information|contents?) (?:\w+ )?(?:in|of) )?(?:this|these)"
    rf"(?:(?<!\. this)(?<!these)| (?:\w+ ){{0,2}}?{_DOCUMENT})"  # After a sentence, "this" alone is its topic.
)
_IS = (
    rf"{_THIS}(?: and \w+ \w+)? (?:is|are|was|were|ha(?:s|ve) (?:now |since )?been|remains?)"
    r"(?: (?:now|still|strictly|highly|only|an?|early|working"
    r"|currently|considered|marked|classified|as|private and|for))* "
)
_STATEMENTS = [
    (
        RESTRICTED,
        rf"{_IS}(confidential|restricted|private|privileged|internal(?= to| use| only|\.|$)|not for \w+ion)\b",
    ),
    (RESTRICTED, rf"{_IS}(?:intended )?(?:for )?(?:the )?({_TEAM}(?: use)? only)"),
    (RESTRICTED, rf"{_IS}(intended (?:only|solely)) for (?:the )?{_TEAM}"),
    (RESTRICTED, rf"{_THIS} (?:contains?|may contain) (?:\w+ ){{0,2}}(confidential|privileged)\b"),
    (RESTRICTED, rf"{_THIS} (?:must|should|may|is) (not (?:to )?be (?:distributed|shared|forwarded|circulated))"),
    (RESTRICTED, rf"((?:do not|don't) {_SPREAD})(?: or \w+)? (?:this {_DOCUMENT}|(?:this )?(?:outside|beyond)\b)"),
    (OUTDATED, rf"{_IS}({_PLAIN[OUTDATED]}|replaced|retired|revoked|expired)\b"),
    (OUTDATED, rf"{_THIS} (?:has )?(no longer appl(?:ies|y)|expired)\b"),
    (OUTDATED, rf"{_IS}(?:kept|retained) for (historical|reference only)"),
    (OUTDATED, rf"(do not use) this {_DOCUMENT}(?:\.|$)"),
    (DRAFT, rf"{_IS}({_PLAIN[DRAFT]})\b"),
    (DRAFT, rf"{_THIS} has (not (?:yet )?been approved)"),
    (DRAFT, rf"{_START}this (draft)\b"),
]
_OPEN_ENDED = re.compile(r"(?:super[sc]eded (?:by|on|from)|replaced by|(?:restricted|internal) to|not for)\b")
_OF_ANOTHER = re.compile(r"(?i)\b(?:super[sc]edes|replaces|see also|related \w+)\b[^|;]*")
_CONTROL = re.compile(
    r"(?:(?:document|policy|doc|data|information|security) )?(?:status|state|classification|sensitivity|confidentiality"
    r"|distribution|access|visibility|marking|version|label)(?: level)?"
)
_BREAK = re.compile(r"[|:;,()\[\]/*!\u2013\u2014\u2022\u00b7]|\.(?!\d)|\s-+\s|--+")
GROUPS_LINE = re.compile(r"^[^\w\n]{0,12}groups?[^\w\n]{0,12}[:=\uff1a]", re.IGNORECASE | re.MULTILINE)


def _words(text: str) -> str:
    text = re.sub(r"\b(?:[A-Za-z] ){3,}[A-Za-z]\b", lambda spaced: spaced[0].replace(" ", ""), text)  # D R A F T
    return " ".join(re.findall(r"[^\W_]+(?:'t)?", text.replace("\u2019", "'").casefold()))


def _rest(words: str) -> str:
    return " ".join(_FILLER.sub(" ", words).split())


def _found(table: dict[str, str], words: str) -> Iterator[tuple[str, re.Match[str]]]:
    return ((kind, found) for kind, pattern in table.items() for found in re.finditer(rf"\b(?:{pattern})\b", words))


def _whole(words: str, place: str) -> list[Mark]:
    """The marks of a phrase that has nothing else, as "strictly private and confidential" has not."""
    plain, marks = list(_found(_PLAIN, words)), []
    for kind, found in plain:
        marks.append(Mark(kind, found[0], place))
        if not _rest(words[: found.start()]) and _OPEN_ENDED.match(words, found.start()):
            return marks  # Whatever follows says by what, or for whom.
    for _, found in plain:
        words = words.replace(found[0], " ")
    for kind, found in list(_found(_ALONE, words)):
        marks.append(Mark(kind, found[0], place))
        words = words.replace(found[0], " ")
    return [] if re.sub(rf"\b(?:{_TEAM}|or|{_SPREAD}|proprietary|use)\b|\s", "", _rest(words)) else marks


def _parts(text: str) -> list[str]:
    return [part for part in _BREAK.split(text[:MAX_LABEL]) if _words(part)]


def in_name(name: str, place: str, is_file: bool = False) -> list[Mark]:
    """Of a title or a page's margin, or else of the name of a file, a folder or a sheet."""
    if is_file:
        name = re.sub(r"(?<=[a-z])(?=[A-Z\d])|(?<=[A-Z\d])(?=[A-Z][a-z])|(?<=[A-Z]{2})(?=\d)", " ", name)
    marks, is_about = [], bool(_ABOUT.search(name.casefold()))
    for part in _parts(name):
        words = _words(part)
        marks += _whole(words, place)
        shouted = set() if name.isupper() else set(map(str.casefold, re.findall(r"[A-Z]{3,}", part)))
        for kind, found in _found(_PLAIN, words):
            before, after = words[: found.start()], words[found.end() :]
            is_topic = _TOPIC_AFTER.match(after) or (_TOPIC_BEFORE.search(before) and not before.endswith("copy of "))
            if kind == RESTRICTED or before:
                is_topic = is_topic or (_MATERIAL.match(after) and (is_about or not is_file))
            if re.match("do not|don't", found[0]) and _rest(after) and not is_file:  # Do not share passwords
                is_topic = True
            if found[0] == "old" and _rest(before) and _rest(after):  # Leave for 16-year-old staff
                is_topic = True
            if found[0] in shouted or not is_topic:
                marks.append(Mark(kind, found[0], place))
        for kind, found in _found(_ALONE, words):
            is_last = is_file and re.fullmatch(_AT_END, found[0]) and not _rest(words[found.end() :])
            if is_last or found[0] in shouted:
                marks.append(Mark(kind, found[0], place))
    return marks


def in_value(value: str, place: str) -> list[Mark]:
    """Of a value such as a status, or a list of keywords."""
    return [mark for part in _parts(value.replace("\\", "/")) for mark in _whole(_words(part), place)]


def in_margin(line: str, place: str) -> list[Mark]:
    """Of a header, a footer or a watermark, where "Acme confidential information" is no topic."""
    line = _OF_ANOTHER.sub("", line)
    named = in_name(re.sub(r"(?i)\binformation\W*$", "", line), place) if len(line) <= MAX_LABEL else []
    return named + in_prose(line, place) + in_line(line, place)


def in_prose(text: str, place: str) -> list[Mark]:
    plain = " ".join(re.sub(r"[*_>\[\]]|-", " ", text[:2000].replace("\u2019", "'")).casefold().split())
    return [Mark(kind, found[1], place) for kind, pattern in _STATEMENTS for found in re.finditer(pattern, plain)]


def in_line(line: str, place: str, is_top: bool = False) -> list[Mark]:
    """Of a line that may be a label. Below the top, "Confidential: pay and health" may be a definition."""
    parts = _parts(line := _OF_ANOTHER.sub("", line))
    marks = [Mark(RESTRICTED, "groups", place)] if GROUPS_LINE.match(line) else []
    for key, value in re.findall(r"(?:^|(?<=[|;,.\t])|(?<=  ))([^:|;,.\t]{1,40}):(?=([^|;\t]*))", line[:MAX_LABEL]):
        marks += in_field(key, value, place)
    if not parts or (not is_top and line.lstrip()[:1].islower()):  # The end of a sentence, after a line break.
        return marks
    labels = [_whole(_words(part), place) for part in parts]
    if is_top and not is_prose(line):
        # A sentence has a full stop, and "Old laptops go to IT" has its mark among several other words.
        short = [part for part in parts if len(_rest(_words(part)).split()) <= 3 and not line.rstrip().endswith(".")]
        marks += [mark for part in short for mark in in_name(part, place)]
        marks += [mark for label in labels for mark in label]
    elif labels[0] and (is_top or parts[0].isupper() or _is_clear(parts, labels)):
        marks += [mark for label in labels for mark in label]
    elif len(parts) > 1 and _words(parts[0]) in ("note", "warning", "important", "notice"):
        marks += labels[1]
    shouted = re.match(r"\W*([A-Z]{5,})\b", line)
    return marks + (_whole(shouted[1].casefold(), place) if shouted and is_top and not line.isupper() else [])


def _is_clear(parts: list[str], labels: list[list[Mark]]) -> bool:
    """Whether a line that starts with a label is no definition of it, nor a heading such as "Internal"."""
    return len(_words(parts[0]).split()) > 1 or (all(labels) and any(_found(_PLAIN, _words(" ".join(parts)))))


def is_prose(line: str) -> bool:
    return max((len(_words(part).split()) for part in _parts(line)), default=0) > 7 or (
        line.rstrip().endswith((".", ":")) and len(line.split()) > 4
    )


def in_field(key: str, value: str, place: str) -> list[Mark]:
    """Of a line or a pair of cells such as "Status: draft"."""
    name = _words(key)
    if re.fullmatch("(?:super[sc]eded|replaced) (?:by|on)", name):
        return [] if is_blank(value) else [Mark(OUTDATED, name.removesuffix(" by").removesuffix(" on"), place)]
    return in_value(value, place) if _CONTROL.fullmatch(name) else []


def is_blank(value: str) -> bool:
    return _words(value) in ("", "n a", "na", "none", "no", "nil", "false", "not applicable", "0")


def in_opening(lines: Sequence[str], place: str) -> list[Mark]:
    marks, is_top = list[Mark](), True
    for line in lines:
        key, colon, value = line.partition(":")
        if not (colon and value.strip() and is_blank(value) and len(key) < 40):  # A form's "Superseded by: none".
            marks += in_line(line, place, is_top) + in_prose(line, place)
        is_top = is_top and not is_prose(line)
    return marks


def distinct(marks: Iterable[Mark], ignored: Iterable[str] = ()) -> list[Mark]:
    """The first of each wording, without those that are `ignored`."""
    first, dropped = dict[str, Mark](), set(map(_words, ignored))
    for mark in marks:
        first.setdefault(_words(mark.words), mark)
    return [mark for words, mark in first.items() if words not in dropped]
