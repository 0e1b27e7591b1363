"""One evaluation as text, for the terminal and for a model card."""

from collections.abc import Iterator
from typing import Any

from jaxformer.reporting import classes
from jaxformer.sweeps.classes import by_class


def number(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}" if abs(value) < 1e5 else f"{value:.3e}"


def bracketed(value: float | None, interval: list[float] | None) -> str:
    """An interval need not be even about its value, so both ends are shown."""
    return number(value) + (f" [{number(interval[0])}, {number(interval[1])}]" if interval else "")


def describe_cost(cost: dict[str, Any]) -> str:
    parts = [f"{cost['seconds']:.1f} s on {cost['device']}, {cost['compile_seconds']:.1f} s of it compiling"]
    if cost["new_tokens"]:
        parts.append(f"{cost['seconds_to_first_token']:.3g} s to a batch's first token")
        parts.append(f"{cost['new_tokens_per_second']:,.1f} new tokens/s")
    elif cost["tokens_per_second"]:
        parts.append(f"{cost['tokens_per_second']:,.0f} tokens/s")
    if "drafted_tokens" in cost:
        share = f" ({cost['acceptance_rate']:.0%})" if cost["drafted_tokens"] else ""
        parts.append(f"{cost['accepted_tokens']:,} of {cost['drafted_tokens']:,} drafted tokens accepted{share}")
    parts += [f"{cost['flops']:.3g} FLOPs", f"peak memory {cost['peak_memory_bytes'] / 2**30:.2f} GiB"]
    parts.append("energy not measured" if cost["energy_joules"] is None else f"{cost['energy_joules']:,.0f} J")
    return "; ".join(parts)


def lines(result: dict[str, Any]) -> Iterator[str]:
    yield f"{result['task']}: {result['model']} on {result['count']:,} examples of {', '.join(result['data'])}"
    for name, value in result["metrics"].items():
        spread = result.get("draws", {}).get(name)
        over = f"  (std {number(spread['std'])} over {len(spread['values'])} draws of examples)" if spread else ""
        yield f"  {name:<22}{bracketed(value, result['ci95'][name])}{over}"
    if by_class(result):
        yield from classes.lines(result)
    main = next(iter(result["metrics"]))
    for field, values in result.get("slices", {}).items():
        yield f"{main} by {field}:"
        for value, group in values.items():
            score = bracketed(group["metrics"][main], group["ci95"][main])
            yield f"  {repr(value)[1:-1]:<21} {score}  n={group['count']:,}"
    for stage, seconds in result.get("latency", {}).items():
        yield f"  seconds, {stage:<13}{seconds['median']:.3f}, and {seconds['p95']:.3f} at the 95th percentile"
    drawn = "examples" if result["units"] == result["count"] else "groups of related examples"
    yield f"Brackets give 95% confidence intervals, which take the {result['units']:,} {drawn} as independent."
    yield f"Cost: {describe_cost(result['cost'])}."
