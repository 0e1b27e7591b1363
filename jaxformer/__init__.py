"""Transformer experiments in JAX that answer with error bars."""

import os
from typing import TYPE_CHECKING

from jaxformer.core.lazy import exports
from jaxformer.core.shipped import VERSION
from jaxformer.parallel.config import NVIDIA_DEVICE_FILES

if TYPE_CHECKING:
    from jaxformer import kernels, rag
    from jaxformer.api import (
        calibrate_rag,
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
    from jaxformer.checkpoints.saved_code import trust
    from jaxformer.checkup import bench_machine
    from jaxformer.core.errors import UserError
    from jaxformer.core.registry import register
    from jaxformer.core.settings import setting
    from jaxformer.inference.generate import generate
    from jaxformer.inference.loading import load
    from jaxformer.inference.tools import use_tools
    from jaxformer.kernel_bench import bench_attention
    from jaxformer.layers.scores import add_loss, log_scalar
    from jaxformer.planning import plan
    from jaxformer.prediction.command import predict
    from jaxformer.pretrained.exports import export
    from jaxformer.reporting.inspection import check_data, compare_tokenizers, inspect, show_data, train_tokenizer
    from jaxformer.sweeps.arms import Range, grid, leave_one_out, named, one_at_a_time, product, search, zipped
    from jaxformer.sweeps.experiment import Experiment
    from jaxformer.sweeps.sizing import plan_sweep
    from jaxformer.training.guards import Diverged
    from jaxformer.training.load import default_config, load_config
    from jaxformer.training.trainer import Trainer

# `plan` needs JAX's CUDA plugin on machines with no GPU. There its check of the driver would log a long traceback.
if not any(map(os.path.exists, NVIDIA_DEVICE_FILES)):
    os.environ.setdefault("JAX_SKIP_CUDA_CONSTRAINTS_CHECK", "1")

__version__ = VERSION
__all__ = [
    "Diverged",
    "Experiment",
    "Range",
    "Trainer",
    "UserError",
    "add_loss",
    "bench_attention",
    "bench_machine",
    "calibrate_rag",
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
    "log_scalar",
    "model_card",
    "named",
    "one_at_a_time",
    "plan",
    "plan_sweep",
    "predict",
    "prepare_data",
    "product",
    "rag",
    "register",
    "report",
    "reproduce",
    "search",
    "setting",
    "show_data",
    "sweep",
    "train",
    "train_tokenizer",
    "trust",
    "use_tools",
    "zipped",
]

__getattr__ = exports(
    __name__,
    {
        "api": "calibrate_rag dataframe evaluate evaluate_rag model_card prepare_data report reproduce sweep train",
        "checkpoints.saved_code": "trust",
        "checkup": "bench_machine",
        "core.errors": "UserError",
        "core.registry": "register",
        "core.settings": "setting",
        "inference.generate": "generate",
        "inference.loading": "load",
        "inference.tools": "use_tools",
        "kernel_bench": "bench_attention",
        "kernels": "kernels",
        "layers.scores": "add_loss log_scalar",
        "planning": "plan",
        "prediction.command": "predict",
        "pretrained.exports": "export",
        "rag": "rag",
        "reporting.inspection": "check_data compare_tokenizers inspect show_data train_tokenizer",
        "sweeps.arms": "Range grid leave_one_out named one_at_a_time product search zipped",
        "sweeps.experiment": "Experiment",
        "sweeps.sizing": "plan_sweep",
        "training.guards": "Diverged",
        "training.trainer": "Trainer",
        "training.load": "default_config load_config",
    },
)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
