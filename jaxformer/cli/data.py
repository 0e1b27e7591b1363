"""The commands about data and tokenizers."""

from argparse import ArgumentParser, Namespace
from typing import Any

import jaxformer
from jaxformer.cli.command import CONFIG, Command, CommandResult
from jaxformer.cli.inference import harmless
from jaxformer.core.errors import UserError

PARTS = ("train", "eval", "test")


def _check_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help=CONFIG)


def _prepare_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--workers", type=int, help="worker processes (default: one per core)")
    _check_flags(parser)


def _prepare(arguments: Namespace) -> CommandResult:
    return jaxformer.prepare_data(arguments.config, overrides=arguments.overrides, workers=arguments.workers)


def _show_counts(result: CommandResult) -> None:
    for part in (*PARTS, *(part for part in result if part.startswith("eval/")), "replay", "removed", "unlabelled"):
        if result.get(part) == {"endless": True}:
            print(f"{part:<8} fresh rows without end")
        elif result.get(part):
            print(
                f"{part:<8} " + ", ".join(f"{name.replace('_', ' ')} {count:,}" for name, count in result[part].items())
            )
    print(f"Vocabulary: {result['vocab_size']:,}." + (f" Cache: {result['cache']}" if "cache" in result else ""))


def _check(arguments: Namespace) -> CommandResult:
    return jaxformer.check_data(arguments.config, overrides=arguments.overrides)


def _show_check(result: CommandResult) -> None:
    _show_counts(result)
    print(f"\nTokens of a document or a record, before any are cut (data.seq_len={result['seq_len']}):")
    for part, lengths in result["lengths"].items():
        print(f"{part:<8} " + ", ".join(f"{name} {length:,.0f}" for name, length in lengths.items()))
    if counts := result.get("label_counts"):
        width = max(map(len, [*result["labels"], "label"]))
        print(f"\n{'label':<{width}}" + "".join(f"{part:>18}" for part in counts))
        for label in result["labels"]:
            cells = (f"{each[label]:>10,}{each[label] / sum(each.values()):>8.1%}" for each in counts.values())
            print(f"{label:<{width}}" + "".join(cells))
    print(f"\nThe first batch. {_what_carries_loss(result)}")
    show_rows(result["batch"])


def _what_carries_loss(result: CommandResult) -> str:
    if result["online"]:
        return "These are prompts. Only the completions, which are sampled in training, carry loss."
    return "[[ ]] marks the tokens that carry loss."


def _rows_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=int, default=3, help="number of sequences (default 3)")
    _check_flags(parser)


def _rows(arguments: Namespace) -> CommandResult:
    return jaxformer.show_data(arguments.config, rows=arguments.rows, overrides=arguments.overrides)


def _show_marked(result: CommandResult) -> None:
    print(_what_carries_loss(result))
    for number, row in enumerate(result["rows"]):
        for name, text in row.items():
            print(f"\n--- Row {number}" + ("" if len(row) == 1 else f", {name}"), harmless(str(text)), sep="\n")


def show_rows(rows: list[dict[str, Any]]) -> None:
    for number, row in enumerate(rows):
        numbers = [f"{name} {value:.4g}" for name, value in row.items() if isinstance(value, float)]
        print(f"Row {number}: {', '.join(numbers)}" if numbers else f"Row {number}")
        # As Python spells them, so that line breaks show and control codes do not reach the terminal.
        print(*(f"  {name:<9}{text!r}" for name, text in row.items() if isinstance(text, str)), sep="\n")


def _train_flags(parser: ArgumentParser) -> None:
    parser.add_argument("out", metavar="OUT", help="the folder for tokenizer.json")
    parser.add_argument("--config", help=f"{CONFIG} (default: just the fields that are set)")


def _train(arguments: Namespace) -> CommandResult:
    return jaxformer.train_tokenizer(arguments.config or {}, arguments.out, overrides=arguments.overrides)


def _show_tokenizer(result: CommandResult) -> None:
    print(f"Wrote {result['vocab_size']:,} pieces to {result['folder']}.")
    print(f"Use them with --config.tokenizer.kind=file --config.tokenizer.file.path={result['folder']}")


def _compare_flags(parser: ArgumentParser) -> None:
    parser.add_argument("tokenizers", nargs="+", metavar="TOKENIZER", help="a file, a folder, a run, a hub id, or byte")
    parser.add_argument(
        "--data", action="append", required=True, metavar="[LANGUAGE=]PATH", help="a text source, one per language"
    )


def _compare(arguments: Namespace) -> CommandResult:
    parts = [each.partition("=") for each in arguments.data]
    named = [
        (name, path) if equals and "/" not in name else (name + equals + path,) * 2 for name, equals, path in parts
    ]
    if len(dict(named)) < len(named):
        raise UserError("--data names a language twice. Give it one file, folder or glob.")
    return jaxformer.compare_tokenizers(arguments.tokenizers, dict(named), overrides=arguments.overrides)


def _show_comparison(result: CommandResult) -> None:
    for tokenizer in result["tokenizers"]:
        width = max(map(len, tokenizer["languages"]))
        print(f"{tokenizer['name']}: {tokenizer['vocab_size']:,} pieces")
        print(f"  {'':<{width}}{'tokens/word':>14}{'tokens/byte':>14}{'unknown':>10}")
        for language, its in tokenizer["languages"].items():
            print(
                f"  {language:<{width}}{its['tokens_per_word']:>14.2f}{its['tokens_per_byte']:>14.3f}"
                f"{its['unknown_rate']:>10.2%}"
            )
    print("A word is what lies between spaces, so compare scripts that use none by tokens per byte.")


COMMANDS = {
    "data prepare": Command(
        "Download the public sets, and build the token cache.", _prepare_flags, _prepare, _show_counts
    ),
    "data check": Command(
        "Show counts, lengths, labels, truncation and the first batch.", _check_flags, _check, _show_check
    ),
    "data show": Command(
        "Show a few sequences as the model will see them, marking the tokens that count in the loss.",
        _rows_flags,
        _rows,
        _show_marked,
    ),
    "tokenizer train": Command("Train a config's tokenizer, and save it.", _train_flags, _train, _show_tokenizer),
    "tokenizer compare": Command(
        "Measure tokenizers on text in several languages.", _compare_flags, _compare, _show_comparison
    ),
}
