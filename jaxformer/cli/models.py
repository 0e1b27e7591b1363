"""The commands that take a trained model: export, inspect and card."""

from argparse import ArgumentParser, Namespace
from typing import Any

import jaxformer
from jaxformer.cli.command import MODEL, Command, CommandResult, given
from jaxformer.cli.data import show_rows


def _export_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("out", metavar="OUT", help="a new folder")
    parser.add_argument("--adapter", action="store_true", help="export only the LoRA adapter, in PEFT's format")


def _inspect_flags(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=MODEL)
    parser.add_argument("--length", type=int, help="sequence length for the FLOP count")
    parser.add_argument("--weights", action="store_true", help="list each parameter's role, optimizer and sharding")
    parser.add_argument("--text", help="write the attention maps of this text")
    parser.add_argument("--second", metavar="TEXT", help="the second text of a pair, or a generative model's target")
    parser.add_argument(
        "--image", metavar="FILE", help="write attention maps over this image; --text is then the question"
    )
    parser.add_argument(
        "--output", metavar="FILE", default="attention.html", help="the HTML file for the attention maps"
    )
    parser.add_argument("--step", type=int, help="show a run's training batch at this step, with each sequence's loss")


def _card_flags(parser: ArgumentParser) -> None:
    parser.add_argument("run", metavar="RUN", help="a finished run")
    parser.add_argument("evaluations", nargs="*", metavar="DIR", help="the run's `eval` folders to include")
    parser.add_argument("--output", metavar="FILE", help="the card (default: card.md in the run's folder)")


def _card(arguments: Namespace) -> CommandResult:
    return jaxformer.model_card(**given(arguments, "run", "evaluations", "output", "overrides"))


def _export(arguments: Namespace) -> CommandResult:
    return jaxformer.export(arguments.model, arguments.out, arguments.overrides, adapter=arguments.adapter)


def _show_export(result: CommandResult) -> None:
    print(f"Wrote a {result['class']} to {result['folder']}: {', '.join(result['files'])}")
    if "code" in result:
        print(f"Load it with these lines, which its README.md has too:\n\n{result['code']}")


def _inspect(arguments: Namespace) -> CommandResult:
    options = given(arguments, "text", "second", "image", "output", "step", "length", "weights", "overrides")
    return jaxformer.inspect(arguments.model, **options)


def _show_weights(weights: dict[str, dict[str, Any]]) -> None:
    rows = [["parameter", "shape", "role", "layer", "optimizer", "sharding"]]
    for path, weight in weights.items():
        layer = "" if weight["layer"] is None else str(weight["layer"])
        rows.append([path, " x ".join(map(str, weight["shape"])), weight["role"], layer])
        if "optimizer" in weight:
            sides = ["+".join(axes) or "-" for axes in weight["sharding"]]
            rows[-1] += [weight["optimizer"] or "frozen", " x ".join(sides) if any(weight["sharding"]) else "whole"]
    widths = [max(map(len, column)) for column in zip(*rows, strict=False)]
    print()
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip())


def _show_inspection(result: CommandResult) -> None:
    labels = f" ({', '.join(result['labels'])})" if result["labels"] else ""
    print(f"{result['model']}: {result['family']}, {result['head']} head{labels}")
    print(f"\n{'part':<26}{'parameters':>16}{'':8}{'FLOPs':>10}")
    for part, its in (result["parts"] | {"total": result}).items():
        flops = f"{its['flops']:>10.3g}{its['flops'] / result['flops']:>8.1%}" if result["flops"] else ""
        print(f"{part:<26}{its['parameters']:>16,}{its['parameters'] / result['parameters']:>8.1%}{flops}")
    if result["flops"]:
        print(f"FLOPs are those of the matmuls in a forward and a backward pass over {result['length']:,} tokens.")
    if "cache_bytes" in result:
        print(f"The KV cache for {result['length']:,} tokens takes {result['cache_bytes']:,} bytes per sequence.")
    if "weights" in result:
        _show_weights(result["weights"])
    if batch := result.get("batch"):
        print(
            f"\nThe batch of step {batch['step']}. Losses are under the weights after step {batch['weights_of_step']}."
        )
        show_rows(batch["rows"])
    if "attention" in result:
        print(f"\nAttention maps: {result['attention']}")


COMMANDS = {
    "card": Command(
        "Write a model card from a run's record.", _card_flags, _card, lambda card: print(f"Wrote {card['card']}")
    ),
    "export": Command("Export a model to a folder that transformers loads.", _export_flags, _export, _show_export),
    "inspect": Command(
        "Show a model's parameters and FLOPs, its attention maps, or a training batch.",
        _inspect_flags,
        _inspect,
        _show_inspection,
    ),
}
