"""Which chunking, retriever and reranker give the right answer, or rightly decline, most often?

The questions are 72 model-labelled ones about CivicActions' handbook. Answers are single sentences, and are not checked
for answerability. The accelerator size tunes the embedder first.
"""

from jaxformer import Experiment, UserError, load_config, one_at_a_time


def get_experiment(size: str = "cpu") -> Experiment:
    if size not in ("cpu", "accelerator"):
        raise UserError(f"size is cpu or accelerator, not {size!r}.")
    config = load_config("rag") if size == "cpu" else load_config("rag:steps=100", {"train.batch_size": 64})
    config.rag.reader, config.rag.exceptions = None, False
    changes: dict[str, list[object]] = {
        "rag.retriever": ["bm25", "dense"],
        "rag.reranker": [None],
        "rag.chunk.size": [300, 1000],
        "rag.chunk.headings": [False],
    }
    return Experiment(config, one_at_a_time(changes), seeds="auto", metric="test/success", margin=0.05)
