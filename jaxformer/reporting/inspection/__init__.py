"""Looking before and after training: at a model, at a batch, at a data set and at tokenizers."""

from jaxformer.reporting.inspection.data import check_data
from jaxformer.reporting.inspection.model import inspect
from jaxformer.reporting.inspection.rows import show_data
from jaxformer.reporting.inspection.tokenizers import compare_tokenizers, train_tokenizer

__all__ = ["check_data", "compare_tokenizers", "inspect", "show_data", "train_tokenizer"]
