"""The rag commands."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

import jaxformer
from jaxformer.cli.command import Command, Result
from jaxformer.cli.inference import harmless, show_evaluation
from jaxformer.core.errors import UserError


def add_commands(command: Callable[[str, str], ArgumentParser]) -> None:
    index = command("index", "Index a folder of documents, or bring its index up to date.")
    index.add_argument("docs", metavar="DOCS", help="a folder, a file or a glob: Markdown, text, HTML, PDF, BEIR JSONL")
    index.add_argument("--config", help="take the settings of a config, such as a trial's config.json")

    ask = command("ask", "Answer a question with citations, or say whom to ask.")
    ask.add_argument("question", metavar="QUESTION", help="in plain words, quoted")
    ask.add_argument("--groups", action="append", metavar="A,B", help="the asker's groups, for which you vouch")
    ask.add_argument(
        "--as_of", "--as-of", metavar="DATE", help="use the versions in force on this day (default: today)"
    )
    ask.add_argument("--user", help="who asks, for the audit log (default: the login name)")

    score = command("eval", "Score each stage of the pipeline on questions, with intervals.")
    score.add_argument("questions", nargs="?", metavar="QUESTIONS", help="a file of questions, or a BEIR folder")
    score.add_argument("--data", metavar="PATH", help="the same, as `eval` names it")
    score.add_argument("--docs", metavar="DOCS", help="the documents that they are about")
    score.add_argument("--index", metavar="DIR", help="take the documents and the settings of this index")
    score.add_argument("--limit", type=int, help="score only the first so many questions")
    score.add_argument("--workdir", metavar="DIR", help="where predictions go (default: a folder under ./runs)")

    audit, purge = command("audit", "Show the audit log."), command("purge", "Delete entries of the audit log.")
    for parser in (audit, purge):
        parser.add_argument("--user", help="only this person's")
        parser.add_argument(
            "--document", help="only those with a passage of this document, by its id, or its name as citations give it"
        )
    for parser in (index, ask, audit, purge):
        parser.add_argument("--index", required=True, metavar="DIR", help="the index's folder")
    for parser in (ask, score):
        parser.set_defaults(config=None)


def _taken(arguments: Namespace, *names: str) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in names}


def _index(arguments: Namespace) -> Result:
    return jaxformer.rag.index(**_taken(arguments, "docs", "index", "config", "overrides"))


def _show_index(result: Result) -> None:
    changes = ", ".join(f"{len(result[kind]):,} {kind}" for kind in ("added", "changed", "removed"))
    print(f"{result['index']} holds {result['passages']:,} passages of {result['documents']:,} documents.")
    print(f"Files: {changes}. Passages embedded: {result['embedded']:,}.")


def _ask(arguments: Namespace) -> Result:
    groups = ";".join(arguments.groups or ())
    return jaxformer.rag.ask(groups=groups, **_taken(arguments, "question", "index", "as_of", "user", "overrides"))


def _show_answer(result: Result) -> None:
    print(harmless(result["answer"]))
    for number, each in enumerate(result["citations"], 1):
        version = [f"{key} {each[key]}" for key in ("version", "effective") if each[key]]
        place = ", ".join([*dict.fromkeys(filter(None, (each["title"], each["section"]))), *version])
        quote = " ... ".join(" ".join(text.split()) for text in (each["lead"], each["quote"]) if text)
        print(harmless(f'\n[{number}] {place} ({each["document"]})\n    "{quote}"'))


def _evaluate(arguments: Namespace) -> Result:
    if bool(arguments.questions) == bool(arguments.data):
        raise UserError("Name the questions once, as in: jaxformer rag eval questions.jsonl --docs=policies")
    options = _taken(arguments, "docs", "index", "limit", "workdir", "overrides")
    return jaxformer.evaluate_rag(arguments.questions or arguments.data, **options)


def _audit(arguments: Namespace) -> Result:
    return jaxformer.rag.audit(**_taken(arguments, "index", "user", "document"))


def _show_audit(result: Result) -> None:
    for entry in result["entries"]:
        print(f"{entry['time']} {entry['user']!r} asked {entry['question']!r}\n    {entry['answer']!r}")
    print(f"Entries: {len(result['entries']):,}. --json has their passages and versions.")


def _purge(arguments: Namespace) -> Result:
    return jaxformer.rag.purge(**_taken(arguments, "index", "user", "document"))


COMMANDS = {
    "rag index": Command(_index, _show_index),
    "rag ask": Command(_ask, _show_answer),
    "rag eval": Command(_evaluate, show_evaluation),
    "rag audit": Command(_audit, _show_audit),
    "rag purge": Command(_purge, lambda result: print(f"Entries deleted: {result['deleted']:,}.")),
}
