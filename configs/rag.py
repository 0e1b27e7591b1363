"""The retrieval pipeline on a company's handbook, for sweeps. With steps, it trains the embedder first."""

from pathlib import Path

from ml_collections import ConfigDict

from jaxformer import load_config


def get_config(steps: int = 0) -> ConfigDict:
    # A language model wrote these questions and their answers.
    dev, test = (str(Path(__file__).with_name(f"handbook_{part}.jsonl")) for part in ("dev", "test"))
    fields = {"eval.task": "rag", "eval.rag.docs": "public:handbook/docs", "eval.data": [dev], "eval.test_data": [test]}
    return load_config(f"rag_embedder:steps={steps}", fields | {"data.holdout": 0.02})
