"""What is each part of the `modern` baseline worth, at equal FLOPs?

Each arm removes one part or tries a new one, and `lm_study` removes them all. The FLOPs leave out the optimizer's work.
"""

from jaxformer import Experiment, grid, load_config, named, product

WITHOUT: dict[str, dict[str, object]] = {
    "AdamW for NorMuon": {"optim.name": "adamw"},
    "no QK-norm": {"model.qk_norm": False},
    "no embedding norm": {"model.embedding_norm": False},
    "neither norm": {"model.qk_norm": False, "model.embedding_norm": False},
    "GELU for SwiGLU": {"model.activation": "gelu"},
}
RIVALS: dict[str, dict[str, object]] = {
    "SOAP for NorMuon": {"optim.name": "soap"},
    "with an attention gate": {"model.attention_gate": True},
    "with value residuals": {"model.value_residuals": True},
    "half Gated DeltaNet": {"model.layer_overrides": {"::2": {"attention": "gated_deltanet"}}},
}


def get_experiment(size: str = "cpu", data: str = "") -> Experiment:
    config = load_config(f"modern:size={size},data={data}")
    lm_study = {path: value for arm in WITHOUT.values() for path, value in arm.items()}
    momentum = {"momentum 0.95": {"optim.normuon.momentum": 0.95}} if size == "cpu" else {}
    arms = named({"modern": {}, "lm_study": lm_study} | WITHOUT | momentum | RIVALS)
    rates = grid({"optim.lr": [config.optim.lr * factor for factor in (0.25, 0.5, 1)]})
    return Experiment(config, product(arms, rates), seeds="auto", margin=0.02, tuned=["optim.lr"], match=["flops"])
