"""Llama 3 8B, for a v5e-256 or an h100-64. Name the text with `llama_8b:data=PATH`."""

from ml_collections import ConfigDict

from jaxformer import default_config


def get_config(data: str = "data/train") -> ConfigDict:
    config = default_config()
    config.data.train = [data]
    config.data.seq_len = 8192
    # The table keeps its published size under any tokenizer with no more ids than this.
    config.model.vocab_size = config.tokenizer.vocab_size = 128_256
    config.tokenizer.kind = "bpe"
    config.tokenizer.sample_bytes = 200_000_000

    config.model.num_layers = 32
    config.model.width = 4096
    config.model.num_heads = 32
    config.model.num_kv_heads = 8
    config.model.mlp_dim = 14_336
    config.model.activation = "swiglu"
    config.model.rotary.base = 500_000.0
    config.model.tie_embeddings = False
    config.model.dtype = "bfloat16"
    config.model.scan_layers = True
    config.model.remat = "full"

    config.optim.lr = 3e-4
    config.optim.warmup_steps = 2000
    config.train.steps = 100_000  # 210 billion tokens.
    config.train.batch_size = 256
    config.mesh.data = 1
    config.mesh.fsdp = -1
    return config
