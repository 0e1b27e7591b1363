"""The commands that run a trained model: generate, eval and predict."""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

import jaxformer
from jaxformer import storage
from jaxformer.cli.command import MODEL, Command, CommandResult, add_flag
from jaxformer.core.errors import UserError
from jaxformer.core.values import from_text

# Each flag is short for a config field: its path, its type and its meaning.
_DECODING: dict[str, tuple[str, Any, str]] = {
    "max_new_tokens": ("decode.max_new_tokens", int, "most tokens to generate"),
    "sampler": ("decode.sampler", str, "greedy, sample, beam, or one of yours (default: as the other flags ask)"),
    "beams": ("decode.beams", int, "search with so many beams"),
    "length_penalty": ("decode.length_penalty", float, "a beam's score is divided by its length to this power"),
    "temperature": ("decode.temperature", float, "sample at this temperature (default: greedy)"),
    "top_k": ("decode.top_k", int, "sample from so many of the likeliest tokens"),
    "top_p": ("decode.top_p", float, "sample from the fewest tokens that have this probability"),
    "repetition_penalty": ("decode.repetition_penalty", float, "above 1, tokens are less likely to come again"),
    "stop": ("decode.stop", list, "a text that ends the output, with \\n for a line break; may be repeated"),
    "schema": ("decode.schema", str, "a JSON Schema file that outputs must follow"),
    "regex": ("decode.regex", str, "a regular expression that outputs must match"),
    "draft_model": ("decode.draft_model", str, "speculative decoding with this smaller model's drafts"),
    "lookup_ngram": ("decode.lookup_ngram", int, "speculative decoding by looking up so many last tokens in the text"),
    "draft_tokens": ("decode.draft_tokens", int, "tokens to draft at a time"),
    "language": (
        "decode.language",
        str,
        "the code of the language that is spoken (default: as trained, or auto to detect it)",
    ),
    "translate": ("decode.translate", bool, "write speech down in English (default: as trained)"),
    "chat": ("prompt.chat", bool, "use the model's chat template"),
    "system": ("prompt.system", str, "the chat's system message"),
    "seed": ("seed", int, "decides samples, and few-shot examples"),
    "batch_size": ("eval.batch_size", int, "rows at a time (default 16)"),
}
_SCORING = _DECODING | {
    "limit": ("eval.limit", int, "score only the first so many records"),
    "slice": ("eval.slices", list, "a field whose values are scored apart; may be repeated"),
    "template": ("prompt.template", str, "Jinja over a record's fields, as in 'Review: {{ text }}\\nMood:'"),
    "shots": ("prompt.shots", int, "solved examples before each question"),
    "examples": ("prompt.examples", list, "the file that they come from"),
    "draws": ("prompt.draws", int, "ask with so many different sets of examples"),
}
_PREDICTING = _DECODING | {
    "template": _SCORING["template"],
    "max_tokens": ("eval.max_tokens", int, "cut each text to so many tokens (default: as trained)"),
}


def _add(parser: ArgumentParser, flags: dict[str, tuple[str, Any, str]]) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    for name, (_, kind, summary) in flags.items():
        how = {bool: {"action": "store_const", "const": True}, list: {"action": "append"}}.get(kind, {"type": kind})
        add_flag(parser, name, help=summary, **how)  # type: ignore[arg-type]


def _fields(arguments: Namespace, flags: dict[str, tuple[str, Any, str]]) -> dict[str, Any]:
    given = {path: value for name, (path, _, _) in flags.items() if (value := getattr(arguments, name)) is not None}
    if both := given.keys() & arguments.overrides.keys():
        raise UserError(f"{min(both)} is set both by its flag and by --config.{min(both)}. Use one.")
    fields = arguments.overrides | given
    if stops := fields.get("decode.stop"):
        listed = from_text(stops, tuple[str, ...]) if isinstance(stops, str) else stops
        fields["decode.stop"] = [text.replace("\\n", "\n") for text in listed]
    return fields


def _generate_flags(parser: ArgumentParser) -> None:
    _add(parser, _DECODING)
    parser.add_argument("--prompt", action="append", default=[], metavar="TEXT", help="may be repeated")
    parser.add_argument("--image", action="append", metavar="FILE", help="what a prompt asks about; may be repeated")
    parser.add_argument("--audio", action="append", metavar="FILE", help="a clip to transcribe; may be repeated")
    parser.add_argument("--tools", metavar="JSON", help="for the chat template: a list of schemas, or a file of it")
    parser.add_argument("--samples", type=int, default=1, help="outputs for each prompt")
    parser.add_argument("--stream", action="store_true", help="print one output as it is generated")


def _eval_flags(parser: ArgumentParser) -> None:
    _add(parser, _SCORING)
    parser.add_argument("--task", required=True, help="such as perplexity, classify or translate; see eval.task")
    parser.add_argument("--data", action="append", default=[], metavar="PATH", help="a source; may be repeated")
    parser.add_argument("--workdir", metavar="DIR", help="where predictions go (default: a folder under ./runs)")


def _generate(arguments: Namespace) -> CommandResult:
    def show(index: int, text: str) -> None:
        print(harmless(text), end="", file=arguments.stdout, flush=True)

    if not (count := max(len(given or ()) for given in (arguments.prompt, arguments.image, arguments.audio))):
        raise UserError("Give the model a --prompt, an --image or --audio.")
    if arguments.stream and (arguments.json or arguments.samples * count > 1):
        raise UserError("--stream prints one output as plain text. Give one prompt, without --samples or --json.")
    options: dict[str, Any] = {"overrides": _fields(arguments, _DECODING), "stream": show if arguments.stream else None}
    options |= {"images": arguments.image, "audio": arguments.audio, "tools": _tools(arguments.tools)}
    result = jaxformer.generate(arguments.model, arguments.prompt, samples=arguments.samples, **options)
    return result | ({"streamed": True} if arguments.stream else {})


def _tools(given: str | None) -> Any:
    if given is None or given.lstrip().startswith(("[", "{")):
        return given
    if not (file := storage.path(given)).is_file():
        raise UserError(f"--tools takes JSON, or a file that holds it, and there is no file {given}.")
    return storage.read_bytes(file).decode("utf-8-sig", "replace")


def harmless(text: str) -> str:
    """A model may write control codes, which must not reach the terminal."""
    return "".join(
        repr(sign)[1:-1] if sign not in "\n\t" and (sign < " " or "\x7f" <= sign < "\xa0") else sign for sign in text
    )


def _show_outputs(result: CommandResult) -> None:
    from jaxformer.reporting.evaluation import describe_cost

    outputs = result["outputs"]
    for number, output in enumerate(outputs, 1):
        if outputs[1:]:
            print(f"--- Output {number}, of prompt {output['prompt'] + 1}")
        print("" if "streamed" in result else harmless(output["text"]), flush=True)
        if output.get("valid") is False:
            print(f"Output {number} is not valid. {output['error']} ({output['stop_reason']})", file=sys.stderr)
    print(f"Cost: {describe_cost(result['cost'])}.", file=sys.stderr)


def _evaluate(arguments: Namespace) -> CommandResult:
    options = {"overrides": _fields(arguments, _SCORING), "workdir": arguments.workdir}
    return jaxformer.evaluate(arguments.model, arguments.task, arguments.data, **options)


def show_evaluation(result: CommandResult) -> None:
    from jaxformer.reporting.evaluation import lines

    print(*lines(result), f"Predictions: {result['workdir']}", sep="\n")


def _predict_flags(parser: ArgumentParser) -> None:
    _add(parser, _PREDICTING)
    parser.add_argument(
        "file", metavar="FILE", help="a table, JSON, a text on each line, or a folder of images or clips"
    )
    summary = "a .csv, .jsonl or .parquet file (default: NAME.predictions.csv or the like, beside FILE)"
    parser.add_argument("--output", metavar="FILE", help=summary)


def _predict(arguments: Namespace) -> CommandResult:
    fields = _fields(arguments, _PREDICTING)
    return jaxformer.predict(arguments.model, arguments.file, arguments.output, overrides=fields)


def _show_predictions(result: CommandResult) -> None:
    columns = result["columns"]
    more = f" and {len(columns) - 8:,} more" if len(columns) > 8 else ""
    print(f"Rows: {result['rows']:,}. New columns: {harmless(', '.join(columns[:8]))}{more}.")
    print(f"Predictions: {result['output']}")


COMMANDS = {
    "generate": Command("Have a model write after some prompts.", _generate_flags, _generate, _show_outputs),
    "eval": Command("Score a model on a task, with intervals.", _eval_flags, _evaluate, show_evaluation),
    "predict": Command("Add a model's predictions to a file's rows.", _predict_flags, _predict, _show_predictions),
}
