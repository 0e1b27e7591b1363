"""What the tests of BART, DINOv2 and ModernBERT ask of transformers."""

import torch
import transformers
from peer import _load, _output, _tensors


def make_bart(folder, settings, generation):
    """With a final_logits_bias, which is a buffer. It makes the end token likely, so that beams end early."""
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(transformers.BartConfig(**settings))
    for name, weight in model.named_parameters():
        weight.data.normal_(float("norm.weight" in name or "norm_embedding.weight" in name), 0.3)
    model.final_logits_bias.normal_()[0, 2] = 3
    model.generation_config.update(**generation)
    model.save_pretrained(folder)


@torch.no_grad()
def generated(model, prompts, options):
    """Under the model's own settings and each of the `options`: the ids after the start token, for each row of ids."""
    loaded = _load(model)
    return [[loaded.generate(torch.tensor([ids]), **each)[0, 1:].tolist() for ids in prompts] for each in options]


@torch.no_grad()
def in_both_precisions(model, inputs):
    """Outputs in float32 and in float64."""
    loaded, inputs = _load(model, spare=None), _tensors(inputs)
    single = _output(loaded(**inputs)).numpy()
    loaded.set_attn_implementation("sdpa")  # ModernBERT's eager softmax is in float32 whatever the model's type.
    return single, _output(loaded.double()(**inputs)).numpy()


def labelled(model, sources, targets):
    """The ids that their tokenizer gives to each source and to each target."""
    ids = transformers.AutoTokenizer.from_pretrained(model)(sources, text_target=targets)
    return ids["input_ids"], ids["labels"]


@torch.no_grad()
def loss_of(model, source, target):
    batch = transformers.AutoTokenizer.from_pretrained(model)([source], text_target=[target], return_tensors="pt")
    return _load(model)(**batch).loss.item()
