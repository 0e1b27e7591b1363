"""GPT-2 small, for a v4-8 or eight GPUs. Name the text with `gpt2_124m:data=PATH`."""

from ml_collections import ConfigDict

from jaxformer import default_config


def get_config(data: str = "data/train") -> ConfigDict:
    config = default_config()
    config.data.train = [data]
    config.data.seq_len = 1024
    # The table keeps its published size under any tokenizer with no more ids than this.
    config.model.vocab_size = config.tokenizer.vocab_size = 50_257
    config.tokenizer.kind = "bpe"
    config.tokenizer.sample_bytes = 100_000_000

    config.model.num_layers = 12
    config.model.width = 768
    config.model.num_heads = 12
    config.model.position = "learned"
    config.model.norm = "layernorm"
    config.model.activation = "gelu"
    config.model.bias = True
    config.model.dtype = "bfloat16"
    config.model.scan_layers = True

    config.optim.lr = 6e-4
    config.optim.warmup_steps = 700
    config.train.steps = 20_000  # 10 billion tokens.
    config.train.batch_size = 512
    config.train.microbatches = 8
    return config
