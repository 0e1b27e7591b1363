"""Which tokenizer gives the fewest bits per byte at equal FLOPs?"""

from jaxformer import Experiment, grid, load_config, named, product


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"lm_study:size={size},data={data}")
    pieces = config.tokenizer.vocab_size or 1024
    kinds = {"byte": {"tokenizer.kind": "byte", "tokenizer.vocab_size": None}} | {
        kind: {"tokenizer.kind": kind, "tokenizer.vocab_size": pieces} for kind in ("byte_bpe", "bpe", "unigram")
    }
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.5, 1, 2)]})
    arms = product(named(kinds), rates)
    return Experiment(
        config, arms, metric="eval/bits_per_byte", seeds="auto", margin=0.03, tuned=["optim.lr"], match=["flops"]
    )
