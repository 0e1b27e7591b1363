"""For peer.py: adapters as people share them, trained by peft under transformers' Trainer."""

from pathlib import Path

import peft
import torch
import transformers
from peer import _output, _tensors
from peer_saved import ONE_STEP


class AnyHead(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return _output(model(**inputs)).sin().mean()


def _base(model, name, tokens, options):
    torch.manual_seed(0)
    base = getattr(transformers, name).from_pretrained(model, attn_implementation="eager", **options)
    if tokens:
        base.resize_token_embeddings(tokens, mean_resizing=False)
    return base


def train(model, name, out, inputs, settings, tokens=None, words=(), saving=None, **options):
    """Returns the outputs of the model that was trained. `tokens` resizes the vocabulary, and `words` are new in it."""
    base, batch = _base(model, name, tokens, options), _tensors(inputs)
    if "eva_config" in settings:
        settings = settings | {"eva_config": peft.EvaConfig(**settings["eva_config"])}
    adapted = peft.get_peft_model(base, peft.LoraConfig(**{"r": 2, "lora_alpha": 3} | settings))
    if "eva_config" in settings:
        mask = {"attention_mask": torch.ones_like(batch["input_ids"])}
        peft.initialize_lora_eva_weights(adapted, [batch | mask] * 2, show_progress_bar=False)
    if start := (saving or {}).get("path_initial_model_for_weight_conversion"):
        adapted.peft_config["default"].init_lora_weights = True
        adapted.save_pretrained(start)
        adapted.peft_config["default"].init_lora_weights = settings["init_lora_weights"]
    steps = ONE_STEP | {"max_steps": 2, "learning_rate": 0.05, "remove_unused_columns": False}
    rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
    trainer = AnyHead(adapted, transformers.TrainingArguments(**steps), transformers.default_data_collator, rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    with torch.no_grad():
        found = _output(adapted.eval()(**batch)).numpy()
    adapted.save_pretrained(out, **saving or {})
    if words:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model)
        tokenizer.add_tokens(list(words))
        tokenizer.save_pretrained(out)
    return found


@torch.no_grad()
def outputs(model, name, adapter, inputs, tokens=None, **options):
    adapted = peft.PeftModel.from_pretrained(_base(model, name, tokens, options), adapter)
    return _output(adapted.eval()(**_tensors(inputs))).numpy()


def ids(folder, text):
    return transformers.AutoTokenizer.from_pretrained(folder)(text)["input_ids"]


def generated(model, name, adapter, text, tokens):
    adapted = peft.PeftModel.from_pretrained(_base(model, name, tokens, {}), adapter)
    tokenizer = transformers.AutoTokenizer.from_pretrained(adapter)
    prompt = tokenizer(text, return_tensors="pt")["input_ids"]
    written = adapted.generate(input_ids=prompt, max_new_tokens=5, do_sample=False)
    return tokenizer.decode(written[0, prompt.shape[1] :], skip_special_tokens=True)


@torch.no_grad()
def as_readme_says(adapter, texts=None, chat=None, images=None):
    """Runs the README's code, and uses only what that defines. Texts are padded into one batch."""
    exec(Path(adapter, "README.md").read_text().split("```python")[1].split("```")[0], defined := {})
    model = defined["model"]
    if images:
        from PIL import Image

        return model(**defined["processor"]([Image.open(x) for x in images], return_tensors="pt")).logits.numpy()
    if "tokenizer" not in defined:
        return model.encode(texts)
    tokenizer = defined["tokenizer"]
    if chat:
        inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        return inputs["input_ids"].numpy(), model(**inputs).logits.numpy(), model.generation_config.eos_token_id
    logits = model(**tokenizer(texts, padding=True, truncation=True, return_tensors="pt")).logits.numpy()
    return logits, transformers.pipeline("text-classification", model, tokenizer=tokenizer)(texts, truncation=True)
