"""What each command calls, and how its result reads in a terminal. JAX is imported only by those that need it."""

from argparse import Namespace

import jaxformer
from jaxformer.cli import bench, data, inference, machine, models, plan, rag, sweeps
from jaxformer.cli.command import Command, Result
from jaxformer.core import shipped


def _list(arguments: Namespace) -> Result:
    if arguments.what == "fields":
        from jaxformer.cli.config_reference import field_reference

        return {"fields": field_reference()}
    kinds: tuple[shipped.Kind, ...] = ("configs", "experiments")
    return {kind: {name: shipped.summary(path) for name, path in shipped.shipped(kind).items()} for kind in kinds}


def _show_list(result: Result) -> None:
    for entry in result.pop("fields", ()):
        print(f"{entry['path']} = {entry['default']!r}\n    {entry['doc']} Takes {entry['takes']}.")
    for kind, summaries in result.items():
        print(f"{kind.capitalize()}:", *(f"  {name:<18}{summary}" for name, summary in summaries.items()), sep="\n")


def _train(arguments: Namespace) -> Result:
    options = {
        "overrides": arguments.overrides,
        "start_from": vars(arguments)["from"],
        "on_change": arguments.on_change,
    }
    return jaxformer.train(arguments.config, arguments.workdir, **options)


def _show_run(result: Result) -> None:
    print(f"{result['status'].capitalize()} at step {result['step']}. {result.get('reason', '')}".strip())
    if "chosen_step" in result:
        print(f"The result is the checkpoint of step {result['chosen_step']}.")
    for name, value in sorted(result["metrics"].items()):
        if value is not None and name.startswith(("eval/", "test/", "retain/", "train/loss")):
            print(f"  {name:<21} {value:,}" if isinstance(value, int) else f"  {name:<21} {value:.4f}")
    print(f"Run folder: {result['workdir']}")


COMMANDS = {
    "list": Command(_list, _show_list),
    "train": Command(_train, _show_run, lambda result: result["status"] == "done"),
    **sweeps.COMMANDS,
    **inference.COMMANDS,
    **rag.COMMANDS,
    "card": models.CARD,
    "export": models.EXPORT,
    "inspect": models.INSPECT,
    **data.COMMANDS,
    "plan": plan.COMMAND,
    "bench attention": bench.COMMAND,
    "bench machine": machine.COMMAND,
}
