"""Llama 3.2 1B, for a v6e-16 or an h100-8. Name the text with `llama_1b:data=PATH`.

One H100 needs --config.train.microbatches=8, or --config.train.batch_size=4.
"""

from ml_collections import ConfigDict

from jaxformer import default_config


def get_config(data: str = "data/train") -> ConfigDict:
    config = default_config()
    config.data.train = [data]
    config.data.seq_len = 4096
    # The table keeps its published size under any tokenizer with no more ids than this.
    config.model.vocab_size = config.tokenizer.vocab_size = 128_256
    config.tokenizer.kind = "bpe"
    config.tokenizer.sample_bytes = 200_000_000

    config.model.num_layers = 16
    config.model.width = 2048
    config.model.num_heads = 32
    config.model.num_kv_heads = 8
    config.model.mlp_dim = 8192
    config.model.activation = "swiglu"
    config.model.rotary.base = 500_000.0
    config.model.rotary.scaling = "llama3"
    config.model.rotary.factor = 32.0
    config.model.dtype = "bfloat16"
    config.model.scan_layers = True

    config.optim.lr = 4e-4
    config.optim.warmup_steps = 2000
    config.train.steps = 200_000  # 26 billion tokens.
    config.train.batch_size = 32
    config.mesh.data = 1
    config.mesh.fsdp = -1
    return config
