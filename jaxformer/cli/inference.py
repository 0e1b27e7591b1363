"""The commands that run a trained model: generate, eval and predict."""

import sys
from argparse import ArgumentParser, Namespace
from typing import Any

import jaxformer
from jaxformer import storage
from jaxformer.cli.command import MODEL, Command, CommandResult, add_flag
from jaxformer.core.errors import UserError

# Each flag is short for a config field: its path, its type and its meaning.
_DECODING: dict[str, tuple[str, Any, str]] = {
    "max_new_tokens": ("decode.max_new_tokens", int, "maximum tokens to generate"),
    "sampler": ("decode.sampler", str, "greedy, sample, beam, or your own (default: implied by the other flags)"),
    "beams": ("decode.beams", int, "beam size for beam search"),
    "length_penalty": ("decode.length_penalty", float, "a beam's score is divided by its length to this power"),
    "temperature": ("decode.temperature", float, "sample at this temperature (default: greedy)"),
    "top_k": ("decode.top_k", int, "sample from the k likeliest tokens"),
    "top_p": ("decode.top_p", float, "sample from the smallest set of tokens with this total probability"),
    "repetition_penalty": ("decode.repetition_penalty", float, "above 1, penalises repeated tokens"),
    "stop": ("decode.stop", list, "a stop string, with \\n for a line break; may be repeated"),
    "schema": ("decode.schema", str, "a JSON Schema file that outputs must follow"),
    "regex": ("decode.regex", str, "a regular expression that outputs must match"),
    "draft_model": ("decode.draft_model", str, "a smaller model that drafts tokens for speculative decoding"),
    "lookup_ngram": ("decode.lookup_ngram", int, "speculative decoding by prompt lookup, with n-grams up to this size"),
    "draft_tokens": ("decode.draft_tokens", int, "tokens to draft at a time"),
    "language": (
        "decode.language",
        str,
        "spoken language code, or auto to detect it (default: the run's training language, else auto)",
    ),
    "translate": ("decode.translate", bool, "translate speech into English (default: as trained)"),
    "chat": ("prompt.chat", bool, "use the model's chat template"),
    "system": ("prompt.system", str, "the chat's system message"),
    "seed": ("seed", int, "seed for sampling and few-shot examples"),
    "batch_size": ("eval.batch_size", int, "sequences per batch (default 16)"),
}
_SCORING = _DECODING | {
    "limit": ("eval.limit", int, "score only the first N records"),
    "slice": ("eval.slices", list, "a field whose values are scored separately; may be repeated"),
    "template": ("prompt.template", str, "Jinja template over a record's fields, as in 'Review: {{ text }}\\nMood:'"),
    "shots": ("prompt.shots", int, "number of few-shot examples"),
    "examples": ("prompt.examples", list, "a file of few-shot examples"),
    "draws": ("prompt.draws", int, "repeat with this many sets of few-shot examples"),
}
_PREDICTING = _DECODING | {
    "template": _SCORING["template"],
    "max_tokens": ("eval.max_tokens", int, "truncate each text to this many tokens (default: as trained)"),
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
    if "decode.stop" in given:
        given["decode.stop"] = [text.replace("\\n", "\n") for text in given["decode.stop"]]
    return arguments.overrides | given


def _generate_flags(parser: ArgumentParser) -> None:
    _add(parser, _DECODING)
    parser.add_argument("--prompt", action="append", default=[], metavar="TEXT", help="a prompt; may be repeated")
    parser.add_argument(
        "--image", action="append", metavar="FILE", help="an image to caption or ask about; may be repeated"
    )
    parser.add_argument("--audio", action="append", metavar="FILE", help="a clip to transcribe; may be repeated")
    parser.add_argument(
        "--tools", metavar="JSON", help="tool schemas for the chat template: a JSON list, or a file that holds one"
    )
    parser.add_argument("--samples", type=int, default=1, help="outputs for each prompt")
    parser.add_argument("--stream", action="store_true", help="print one output as it is generated")


def _eval_flags(parser: ArgumentParser) -> None:
    _add(parser, _SCORING)
    parser.add_argument("--task", required=True, help="such as perplexity, classify or translate; see eval.task")
    parser.add_argument(
        "--data", action="append", default=[], metavar="PATH", help="the data to score; may be repeated"
    )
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

    print(*lines(result), f"The scores and predictions are in {result['workdir']}", sep="\n")


def _predict_flags(parser: ArgumentParser) -> None:
    _add(parser, _PREDICTING)
    parser.add_argument("file", metavar="FILE", help="a table, JSON, one text per line, or a folder of images or clips")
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
    "generate": Command("Generate text from prompts, images or audio.", _generate_flags, _generate, _show_outputs),
    "eval": Command("Score a model on a task, with confidence intervals.", _eval_flags, _evaluate, show_evaluation),
    "predict": Command("Add a model's predictions to a file's rows.", _predict_flags, _predict, _show_predictions),
}
