"""Transformer experiments in JAX that answer with error bars."""

import importlib
import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxformer import kernels, rag
    from jaxformer.api import (
        dataframe,
        evaluate,
        evaluate_rag,
        model_card,
        prepare_data,
        report,
        reproduce,
        sweep,
        train,
    )
    from jaxformer.checkup import bench_machine
    from jaxformer.config.fields import setting
    from jaxformer.config.load import default_config, load_config
    from jaxformer.decoding.generation import generate
    from jaxformer.decoding.tools import use_tools
    from jaxformer.errors import UserError
    from jaxformer.inspection import check_data, compare_tokenizers, inspect, train_tokenizer
    from jaxformer.planning import plan
    from jaxformer.registry import register
    from jaxformer.runs.exports import export
    from jaxformer.runs.loading import load
    from jaxformer.sweeps.arms import Range, grid, leave_one_out, named, one_at_a_time, product, search, zipped
    from jaxformer.sweeps.experiment import Experiment
    from jaxformer.sweeps.sizing import plan_sweep
    from jaxformer.tuning import bench_attention

# `plan` needs JAX's CUDA plugin on machines with no GPU. There its check of the driver would log a long traceback.
if not any(map(os.path.exists, ("/dev/nvidiactl", "/dev/dxg"))):
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")

__version__ = "0.1.0"
__all__ = [
    "Experiment",
    "Range",
    "UserError",
    "bench_attention",
    "bench_machine",
    "check_data",
    "compare_tokenizers",
    "dataframe",
    "default_config",
    "evaluate",
    "evaluate_rag",
    "export",
    "generate",
    "grid",
    "inspect",
    "kernels",
    "leave_one_out",
    "load",
    "load_config",
    "model_card",
    "named",
    "one_at_a_time",
    "plan",
    "plan_sweep",
    "prepare_data",
    "product",
    "rag",
    "register",
    "report",
    "reproduce",
    "search",
    "setting",
    "sweep",
    "train",
    "train_tokenizer",
    "use_tools",
    "zipped",
]

# Imported on first use, so that `jaxformer --help` and the data workers never load JAX.
_HOMES = {
    "api": (
        "dataframe",
        "evaluate",
        "evaluate_rag",
        "model_card",
        "prepare_data",
        "report",
        "reproduce",
        "sweep",
        "train",
    ),
    "checkup": ("bench_machine",),
    "config.fields": ("setting",),
    "config.load": ("default_config", "load_config"),
    "decoding.generation": ("generate",),
    "decoding.tools": ("use_tools",),
    "errors": ("UserError",),
    "inspection": ("check_data", "compare_tokenizers", "inspect", "train_tokenizer"),
    "runs.exports": ("export",),
    "runs.loading": ("load",),
    "planning": ("plan",),
    "registry": ("register",),
    "sweeps.arms": ("Range", "grid", "leave_one_out", "named", "one_at_a_time", "product", "search", "zipped"),
    "sweeps.experiment": ("Experiment",),
    "sweeps.sizing": ("plan_sweep",),
    "tuning": ("bench_attention",),
}


def __getattr__(name: str) -> Any:
    if name in ("kernels", "rag"):
        return importlib.import_module(f"jaxformer.{name}")
    for module, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"jaxformer.{module}"), name)
    raise AttributeError(f"module 'jaxformer' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
