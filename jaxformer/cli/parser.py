"""The commands' flags."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

import jaxformer
from jaxformer.cli import bench, data, inference, machine, models, plan, rag, sweeps
from jaxformer.core.errors import UserError, suggestion

_OVERRIDES = (
    "Set any field with --config.FIELD=VALUE, as in --config.optim.lr=3e-4. `jaxformer list fields` has them all."
)
_LISTS = (
    "data.train",
    "data.eval",
    "data.test",
    "imports",
    "rag.high_stakes",
    "rag.where",
)  # Of any other field, the last value counts.
_CONFIG = "a shipped name or a file, with optional arguments: NAME:key=value,..."


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def parse(argv: Sequence[str]) -> argparse.Namespace:
    """The flags, with each --config.FIELD=VALUE in `overrides`."""
    overrides, rest, words = {}, [], iter(argv)
    for word in words:
        if word.startswith("--config."):
            path, equals, value = word.removeprefix("--config.").partition("=")
            if path in overrides and path in _LISTS:
                raise UserError(
                    f"--config.{path} is given twice, and the first would be lost. Use --config.{path}=A,B."
                )
            overrides[path] = value if equals else next(words, "--")
            if not equals and overrides[path].startswith("--"):
                raise UserError(f"{word} needs a value, as in {word}=VALUE.")
        else:
            rest.append(word)
    arguments, unknown = whole_parser().parse_known_args(rest or ["--help"])
    arguments.command = f"{arguments.command} {vars(arguments).get('action', '')}".strip()
    if unknown:
        flag = unknown[0].partition("=")[0]
        hint = suggestion(flag, [f"--{name}" for name in vars(arguments)])
        if flag.startswith("--") and "config" in arguments:
            hint = hint or f" A config field is set with --config.{flag[2:]}=VALUE."
        raise UserError(f"`jaxformer {arguments.command}` does not take {flag}.{hint}")
    if overrides and "config" not in arguments:
        raise UserError(f"`jaxformer {arguments.command}` takes no config fields.")
    arguments.overrides = overrides
    return arguments


def whole_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="jaxformer", description=jaxformer.__doc__)
    parser.add_argument("--version", action="version", version=jaxformer.__version__)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(group: Any, name: str, summary: str, epilog: str | None = None) -> argparse.ArgumentParser:
        added = group.add_parser(name, help=summary, description=summary, epilog=epilog)
        added.add_argument("--json", action="store_true", help="print the result as one JSON document")
        return added

    listing = command(commands, "list", "Show the shipped configs and experiments, or every config field.")
    listing.add_argument("what", nargs="?", choices=["fields"], help="show the config fields")

    train = command(commands, "train", "Train one run, or resume it.", _OVERRIDES)
    train.add_argument("--config", required=True, help=_CONFIG)
    train.add_argument("--from", metavar="RUN@STEP", help="start from that step's weights, optimizer and data position")

    sweep = command(commands, "sweep", "Run every arm over several seeds, and say which wins.", _OVERRIDES)
    sweep.add_argument("--config", help=_CONFIG)
    sweeps.add_sweep_flags(sweep)

    for runs in (train, sweep):
        runs.add_argument("--workdir", metavar="DIR", help="where results go (default: a folder under ./runs)")
        runs.add_argument(
            "--on_change",
            "--on-change",
            choices=["keep", "rerun"],
            help="if data or source has changed: keep what the folder holds, or set it aside and start again",
        )

    report = command(commands, "report", "Compare sweeps and runs, even live, or evaluations, and write the page.")
    report.add_argument(
        "folders", nargs="+", metavar="DIR", help="sweep, run or eval folders; the first has the baseline"
    )
    report.add_argument(
        "--output",
        metavar="FILE",
        help="the page (default: in the first folder); tables in .md, .csv or .tex; plots in .pdf",
    )
    for compares in (sweep, report):
        compares.add_argument("--metric", help="what to compare, such as eval/bits_per_byte (default: eval/loss)")

    again = command(commands, "reproduce", "Train a run again from its record, and compare bit for bit.")
    again.add_argument("run", metavar="RUN", help="a run folder, such as a sweep's trial")
    again.add_argument("--workdir", metavar="DIR", help="keep the new run here (default: it is thrown away)")

    planning = command(commands, "plan", "Compile a run for hardware that is not here, and say if it fits.", _OVERRIDES)
    planning.add_argument("--config", help=_CONFIG)
    plan.add_flags(planning)

    subjects = commands.add_parser("bench", help="Check and time kernels, or whole runs, on this machine's device.")
    subject = subjects.add_subparsers(dest="action", required=True, metavar="SUBJECT")
    bench.add_flags(command(subject, "attention", "Check, tune and time each backend, and keep the winners for auto."))
    machine.add_flags(
        command(subject, "machine", "Try kernels, recipes, a sweep, resuming and generating on a new machine.")
    )

    inference.add_generate_flags(command(commands, "generate", "Have a model write after some prompts.", _OVERRIDES))
    inference.add_eval_flags(command(commands, "eval", "Score a model on a task, with intervals.", _OVERRIDES))
    models.add_card_flags(command(commands, "card", "Write a model card from a run's record.", _OVERRIDES))
    models.add_export_flags(command(commands, "export", "Write a model as a folder that transformers loads."))
    models.add_inspect_flags(command(commands, "inspect", "Show a model's parts, its attention, or a step's batch."))

    of_rag = commands.add_parser("rag", help="Answer questions from your documents, and score the answers.")
    steps = of_rag.add_subparsers(dest="action", required=True, metavar="ACTION")
    rag.add_commands(lambda name, summary: command(steps, name, summary, _OVERRIDES * (name not in ("audit", "purge"))))

    of_data = commands.add_parser("data", help="Prepare or check a config's data.")
    actions = of_data.add_subparsers(dest="action", required=True, metavar="ACTION")
    prepare = command(actions, "prepare", "Download the public sets, and build the token cache.", _OVERRIDES)
    prepare.add_argument("--workers", type=int, help="processes (default: one for each core)")
    check = command(actions, "check", "Show counts, lengths, labels, what is cut, and the first batch.", _OVERRIDES)
    for reads in (prepare, check):
        reads.add_argument("--config", required=True, help=_CONFIG)

    of_tokenizers = commands.add_parser("tokenizer", help="Train or compare tokenizers.")
    actions = of_tokenizers.add_subparsers(dest="action", required=True, metavar="ACTION")
    learn = command(actions, "train", "Learn a config's tokenizer, and save it.", _OVERRIDES)
    learn.add_argument("out", metavar="OUT", help="the folder for tokenizer.json")
    learn.add_argument("--config", help=f"{_CONFIG} (default: just the fields that are set)")
    data.add_compare_flags(command(actions, "compare", "Measure tokenizers on text in several languages.", _OVERRIDES))
    return parser
