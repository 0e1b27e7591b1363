"""The table of commands, with `list` and `train`. JAX is imported only once a command needs it."""

from argparse import ArgumentParser, Namespace

import jaxformer
from jaxformer.cli import bench, data, inference, machine, models, plan, rag, sweeps
from jaxformer.cli.command import CONFIG, Command, CommandResult, add_workdir_flags, given
from jaxformer.core import shipped


def _list_flags(parser: ArgumentParser) -> None:
    parser.add_argument("what", nargs="?", choices=["fields"], help="show the config fields")


def _list(arguments: Namespace) -> CommandResult:
    if arguments.what == "fields":
        from jaxformer.cli.config_reference import field_reference

        return {"fields": field_reference()}
    return {
        kind: {name: shipped.summary(path) for name, path in shipped.shipped(kind).items()} for kind in shipped.KINDS
    }


def _show_list(result: CommandResult) -> None:
    for entry in result.pop("fields", ()):
        print(f"{entry['path']} = {entry['default']!r}\n    {entry['doc']} Takes {entry['takes']}.")
    for kind in shipped.KINDS:
        if summaries := result.get(kind):
            print(f"{kind.capitalize()}, whose files are in {shipped.folder(kind)}:")
            print(*(f"  {name:<19} {summary}" for name, summary in summaries.items()), sep="\n")


def _train_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--config", required=True, help=CONFIG)
    parser.add_argument(
        "--from", metavar="RUN@STEP", help="branch from this checkpoint's weights, optimizer state and data position"
    )
    add_workdir_flags(parser)


def _train(arguments: Namespace) -> CommandResult:
    options = given(arguments, "config", "workdir", "overrides", "on_change")
    return jaxformer.train(**options, start_from=vars(arguments)["from"])


def _show_run(result: CommandResult) -> None:
    from jaxformer.reporting.classes import run_lines

    print(f"{result['status'].capitalize()} at step {result['step']}. {result.get('reason', '')}".strip())
    if "chosen_step" in result:
        print(f"The result is the checkpoint of step {result['chosen_step']}.")
    prefixes = ("eval/", "test/", "retain/", "train/loss", "train/reward", "train/tied_groups")
    shown = {name: x for name, x in result["metrics"].items() if x is not None and name.startswith(prefixes)}
    for name in [name for name in shown if name.endswith("/examples")]:
        if shown.get(count := name.removesuffix("examples") + "count") == shown[name]:  # The loss's and the task's.
            del shown[count]
    width = max([21, *map(len, shown)])
    for name, value in sorted(shown.items(), key=lambda item: item[0].rpartition("/")):
        print(f"  {name:<{width}} {value:,}" if isinstance(value, int) else f"  {name:<{width}} {value:.4f}")
    print(*run_lines(result), f"Run folder: {result['workdir']}", sep="\n")


COMMANDS = {
    "list": Command(
        "Show the shipped configs and experiments, or every config field.",
        _list_flags,
        _list,
        _show_list,
        takes_fields=False,
    ),
    "train": Command(
        "Train one run, or resume it.", _train_flags, _train, _show_run, lambda run: run["status"] == "done"
    ),
    **sweeps.COMMANDS,
    "plan": plan.COMMAND,
    "bench attention": bench.COMMAND,
    "bench machine": machine.COMMAND,
    **inference.COMMANDS,
    **models.COMMANDS,
    **rag.COMMANDS,
    **data.COMMANDS,
}
GROUPS = {  # The first word of a command that has two: what its second word is called, and its help.
    "bench": ("SUBJECT", "Check and time kernels, or whole runs, on this machine's device."),
    "rag": ("ACTION", "Answer questions from your documents, and score the answers."),
    "data": ("ACTION", "Prepare or check a config's data."),
    "tokenizer": ("ACTION", "Train or compare tokenizers."),
}
