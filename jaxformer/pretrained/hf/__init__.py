"""Hugging Face models in and out. A model type is settings of the one block, and a table of weight names."""

from jaxformer.pretrained.hf import bert, gpt2, llama, t5, vision, whisper

ARCHITECTURES = {
    each.model_type: each for module in (gpt2, llama, bert, t5, vision, whisper) for each in module.ARCHITECTURES
}
