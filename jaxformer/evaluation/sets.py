"""The fields of a named held-out set, and the names of its metrics.

A set is the run's config with a few fields changed: eval.sets.long.seq_len=512 stands for data.seq_len=512.
"""

from jaxformer.core.settings import Field, all_fields
from jaxformer.data.config import DataConfig
from jaxformer.inference.config import DecodeConfig, PromptConfig

SETS = "eval.sets."
# These fields of `data` and `eval` describe training or the whole run, so no set has its own.
_OF_RUN = {
    *("train", "weights", "eval", "test", "test_data", "dir", "tfds_dir", "augment", "train_rows"),
    *("holdout", "holdout_max_bytes", "holdout_copies", "split_seed", "stratify"),
    *("min_chars", "max_chars", "drop_pattern", "deduplicate"),
    *("every", "metric", "choose", "patience", "sets"),
}


def set_fields(eval_config: type) -> dict[str, tuple[str, Field]]:
    """By its name in a set, each field that a set may have, with its path in the root config."""
    sections = {"data.": DataConfig, "eval.": eval_config}
    fields = {
        name: (prefix + name, field)
        for prefix, section in sections.items()
        for name, field in all_fields(section)
        if name.partition(".")[0] not in _OF_RUN
    }
    whole = (*all_fields(PromptConfig, "prompt."), *all_fields(DecodeConfig, "decode."))
    return fields | {path: (path, field) for path, field in whole}


def split_metric(metric: str) -> tuple[str, str]:
    """What was scored, and the metric's own name: ("test", "loss"), or ("eval/long", "loss") for the set `long`."""
    part, _, name = metric.partition("/")
    of_set, _, rest = name.partition("/")
    return (f"eval/{of_set}", rest) if part == "eval" and rest else (part, name)


def set_of(metric: str) -> str:
    """The name of the set that the metric belongs to, or else ""."""
    return split_metric(metric)[0].partition("/")[2]


def predictions_of(part: str) -> str:
    """Where in a run's folder the predictions for "eval", "test" or "eval/long" are saved."""
    return f"evaluations/{part.replace('/', '.')}"
