"""nanoGPT's recipe for a CPU: characters of Tiny Shakespeare, or of any text file named by `nanogpt_cpu:data=FILE`."""

from ml_collections import ConfigDict

from jaxformer import default_config


def get_config(data: str = "public:tinyshakespeare/input.txt") -> ConfigDict:
    config = default_config()
    config.data.train = [data]
    config.data.holdout = 0.1
    config.data.seq_len = 64
    config.tokenizer.kind = "char"

    config.model.num_layers = 4
    config.model.num_heads = 4
    config.model.width = 128
    config.model.position = "learned"
    config.model.norm = "layernorm"
    config.model.activation = "gelu_exact"

    config.optim.lr = 1e-3
    config.optim.warmup_steps = 100
    config.optim.final_lr_fraction = 0.1
    config.optim.adamw.b2 = 0.99
    config.optim.weight_decay = 0.1
    config.optim.clip_norm = 1.0
    config.train.steps = 2000
    config.train.batch_size = 12
    return config
