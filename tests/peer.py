"""The reference: transformers on PyTorch. It answers pickled calls on stdin, and knows nothing of jaxformer."""

import importlib
import os
import pickle
import sys
import traceback

import torch
import transformers
from peer_layers import hf_layer, value_residual_stack  # noqa: F401

sys.path.append(os.path.join(os.path.dirname(__file__), "..", "benchmarks"))

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def make(folder, name, settings, dtype="float32", shard_size="1GB"):
    """Saves a model whose weights are all random and large, so that none can be misplaced unnoticed."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**settings))
    for weight in model.parameters():
        weight.data.normal_(float(weight.ndim == 1), 0.3)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=shard_size)


def _load(model, name=None, spare=()):
    name = name or transformers.AutoConfig.from_pretrained(model).architectures[0]
    loaded, report = getattr(transformers, name).from_pretrained(
        model, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not [key for key in report["missing_keys"] if "pooler" not in key or "Sequence" in name], report
    assert spare is None or not report["unexpected_keys"], report
    return loaded.eval()


def _tensors(inputs):
    return {
        name: torch.tensor(array) if array.dtype.kind == "f" else torch.tensor(array).long()
        for name, array in inputs.items()
    }


def _output(result):
    if "start_logits" in result:
        return torch.stack([result.start_logits, result.end_logits], -1)
    return result.logits if "logits" in result else result.last_hidden_state


@torch.no_grad()
def outputs(model, inputs, name=None, spare=()):
    return _output(_load(model, name, spare)(**_tensors(inputs))).numpy()


@torch.no_grad()
def attentions(model, inputs):
    return [each.numpy() for each in _load(model)(**_tensors(inputs), output_attentions=True).attentions]


def tokenise(model, texts, pairs=None):
    return dict(transformers.AutoTokenizer.from_pretrained(model)(texts, pairs))


@torch.no_grad()
def from_text(model, texts, pairs=None):
    """As a user of transformers would: their tokenizer pads the batch."""
    inputs = transformers.AutoTokenizer.from_pretrained(model)(texts, pairs, padding=True, return_tensors="pt")
    return _output(_load(model)(**inputs)).numpy(), inputs["attention_mask"].numpy()


@torch.no_grad()
def generate(model, prompts, chat=False, **options):
    """Each prompt alone. The new tokens, with the end token if there is one."""
    loaded, tokenizer, outputs = _load(model), transformers.AutoTokenizer.from_pretrained(model), []
    for prompt in prompts:
        if chat:
            messages = [{"role": "user", "content": prompt}]
            inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        else:
            inputs = tokenizer(prompt, return_tensors="pt")
        ids = loaded.generate(**inputs, do_sample=False, **options)[0].tolist()
        outputs.append(ids[1 if loaded.config.is_encoder_decoder else inputs["input_ids"].shape[1] :])
    return outputs


@torch.no_grad()
def greedy(model, prompts, count):
    """The next tokens after each row of ids, alone. No token ends a row, and none is forced or forbidden."""
    loaded, found = _load(model), []
    start = getattr(loaded.config, "decoder_start_token_id", None)
    loaded.generation_config = transformers.GenerationConfig(max_new_tokens=count, decoder_start_token_id=start)
    for ids in map(torch.tensor, prompts):
        found.append(loaded.generate(ids[None], attention_mask=torch.ones_like(ids)[None])[0, -count:].tolist())
    return found


def score(name, *arguments):
    import reference_scores

    return getattr(reference_scores, name)(*arguments)


def fine_tune(model, name, batches, lr, weight_decay):
    """The loss of each step, under AdamW with clipping and no dropout."""
    return _losses(_load(model, name, None), batches, lr, weight_decay)


def _losses(model, batches, lr, weight_decay):
    groups = [
        {
            "params": [weight for weight in model.parameters() if (weight.ndim > 1) == decays],
            "weight_decay": weight_decay * decays,
        }
        for decays in (True, False)
    ]
    optimizer, losses = torch.optim.AdamW(groups, lr, betas=(0.9, 0.95)), []
    for batch in batches:
        loss = model(**_tensors(batch)).loss
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    return losses


def processor(folder, name, **settings):
    getattr(transformers, name)(**settings).save_pretrained(folder)


def _pixels(model, files):
    from PIL import Image

    made = transformers.AutoConfig.from_pretrained(model).model_type
    kind = {"vit": "ViT", "clip": "CLIP", "idefics3": "Idefics3", "dinov2": "Bit"}[made]
    images = [Image.open(file).convert("RGB") for file in files]
    return getattr(transformers, f"{kind}ImageProcessorPil").from_pretrained(model)(images, return_tensors="pt")


def pixels(model, files):
    return _pixels(model, files)["pixel_values"].numpy()


@torch.no_grad()
def of_images(model, files, tokens=None, **options):
    """Logits from the raw files. A dual encoder's are those of each image with each row of tokens."""
    inputs = _pixels(model, files) | _tensors(tokens or {})
    result = _load(model)(**inputs, **options)
    return (result.logits_per_image if tokens else _output(result)).numpy()


@torch.no_grad()
def answers(model, files, questions, new_tokens, **options):
    """For each: the prompt's ids, the logits that follow it, and the greedy answer's ids."""
    from PIL import Image

    loaded, own, found = _load(model), transformers.AutoProcessor.from_pretrained(model, backend="pil"), []
    for file, question in zip(files, questions, strict=True):
        asked = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
        text = own.apply_chat_template(asked, add_generation_prompt=True)
        inputs = own(text=text, images=[Image.open(file)], return_tensors="pt", **options)
        result = loaded.generate(
            **inputs, max_new_tokens=new_tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
        )
        prompt = inputs["input_ids"][0].tolist()
        found.append((prompt, result.logits[0][0].numpy(), result.sequences[0, len(prompt) :].tolist()))
    return found


def frames(model, files):
    import soundfile

    front = transformers.AutoFeatureExtractor.from_pretrained(model)
    waves = [soundfile.read(file, dtype="float32")[0] for file in files]
    return front(waves, sampling_rate=16000, return_tensors="np")["input_features"]


@torch.no_grad()
def transcripts(model, files, **options):
    loaded, tokenizer = _load(model), transformers.AutoTokenizer.from_pretrained(model)
    ids = loaded.generate(torch.tensor(frames(model, files)), do_sample=False, **options)
    return [tokenizer.decode(row, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip() for row in ids]


def make_lora(model, folder, name=None, **settings):
    """Saves an adapter whose weights are all random."""
    import peft

    torch.manual_seed(0)
    base = getattr(transformers, name).from_pretrained(model, num_labels=3) if name else _load(model)
    adapted = peft.get_peft_model(base, peft.LoraConfig(**settings))
    for weight in (weight for weight in adapted.parameters() if weight.requires_grad):
        weight.data.add_(0.2 * torch.randn(weight.shape))
    adapted.save_pretrained(folder)


def _with_lora(model, folder, name, labels):
    import peft

    options = {"num_labels": labels} if labels else {}
    base = getattr(transformers, name).from_pretrained(model, **options) if name else _load(model)
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True).eval()


@torch.no_grad()
def lora_outputs(model, folder, inputs, name=None, labels=None):
    return _output(_with_lora(model, folder, name, labels)(**_tensors(inputs))).numpy()


def lora_losses(model, folder, batches, lr):
    return _losses(_with_lora(model, folder, None, None), batches, lr, 0.0)


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout.buffer, sys.stderr
    while sys.stdin.buffer.peek(1):
        folder, function, arguments, options = pickle.load(sys.stdin.buffer)
        os.chdir(folder)
        try:
            module, _, function = function.rpartition(".")  # "peer_layers.f" is a function of that file.
            functions = vars(importlib.import_module(module)) if module else globals()
            pickle.dump((functions[function](*arguments, **options), None), replies)
        except Exception:
            pickle.dump((None, traceback.format_exc()), replies)
        replies.flush()
