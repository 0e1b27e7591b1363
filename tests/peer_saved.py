"""For peer.py: models as they are after real use, trained for a step and saved by transformers or trl."""

import datasets
import torch
import transformers
from peer import _load, _output, _pixels, _tensors

TEXTS = ["a cat sat", "the dog ran far"]
ONE_STEP = {"max_steps": 1, "learning_rate": 0.01, "per_device_train_batch_size": 2, "use_cpu": True}
ONE_STEP |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "output_dir": "scratch"}


class WithoutHead(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs).last_hidden_state[..., 0].mean()


class Contrastive(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        return model(**inputs, return_loss=True).loss


def _labels(model, ids):
    name, rows = type(model).__name__, len(TEXTS)
    if "QuestionAnswering" in name:
        return {"start_positions": torch.tensor([1, 2]), "end_positions": torch.tensor([2, 3])}
    if "TokenClassification" in name:
        return {"labels": ids % model.config.num_labels}
    if "Classification" in name:
        return {"labels": torch.arange(rows) if model.config.num_labels > 1 else torch.tensor([0.5, 2.0])}
    return {} if name.endswith("Model") and "LMHead" not in name else {"labels": ids}


def _run(trainer, out):
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.save_model(out)


def _trainer(kind, arguments, model, batch, **more):
    rows = [{name: x[row] for name, x in batch.items()} for row in range(len(TEXTS))]
    return kind(model, arguments, transformers.default_data_collator, rows, **more)


def with_trainer(model, out, labels=None):
    """An encoder-decoder is also evaluated by generating, which makes Seq2SeqTrainer write every default."""
    loaded, tokenizer = _load(model, spare=None), transformers.AutoTokenizer.from_pretrained(model)
    batch = dict(tokenizer(TEXTS, padding=True, return_tensors="pt"))
    targets = _labels(loaded, batch["input_ids"]) if labels is None else _tensors({"labels": labels})
    generates = loaded.config.is_encoder_decoder and loaded.can_generate()
    if generates:
        kind = transformers.Seq2SeqTrainer
        arguments = transformers.Seq2SeqTrainingArguments(**ONE_STEP, predict_with_generate=True)
    else:
        kind, arguments = transformers.Trainer if targets else WithoutHead, transformers.TrainingArguments(**ONE_STEP)
    trainer = _trainer(kind, arguments, loaded, batch | targets, processing_class=tokenizer)
    if generates:
        trainer.evaluate(trainer.train_dataset)
    _run(trainer, out)


def with_trainer_on(model, out, inputs, files=None):
    """A model of images or of speech. Its processor's file is the caller's to copy."""
    batch = _tensors(inputs) | (dict(_pixels(model, files)) if files else {})
    kind = Contrastive if (loaded := _load(model)).config.model_type == "clip" else transformers.Trainer
    _run(_trainer(kind, transformers.TrainingArguments(**ONE_STEP), loaded, batch), out)


def with_trl(model, out, method):
    import trl

    pairs = {"prompt": ["a cat", "the dog"], "chosen": [" sat", " ran"], "rejected": [" flew", " sang"]}
    data = datasets.Dataset.from_dict({"text": TEXTS} if method == "SFT" else pairs)
    arguments = getattr(trl, f"{method}Config")(**ONE_STEP, bf16=False)
    _run(getattr(trl, f"{method}Trainer")(model, args=arguments, train_dataset=data), out)


@torch.no_grad()
def each_from_text(model, texts, targets=None):
    """Each text alone, with its target if the model writes one."""
    loaded, tokenizer = _load(model), transformers.AutoTokenizer.from_pretrained(model)
    pairs = zip(texts, targets or [None] * len(texts), strict=True)
    return [_output(loaded(**tokenizer(a, text_target=b, return_tensors="pt")))[0].numpy() for a, b in pairs]


def classified(model, texts, **options):
    """By label, the scores of `pipeline` for a padded batch."""
    pipeline = transformers.pipeline("text-classification", model, device="cpu")
    found = pipeline(texts, top_k=None, batch_size=len(texts), **options)
    return [{each["label"]: each["score"] for each in row} for row in found]


def generation_settings(model):
    return _load(model).generation_config.to_diff_dict()


def common_keys():
    """The keys of any config.json, and those of generation_config.json with their defaults."""
    generation = transformers.GenerationConfig()
    defaults = generation.to_dict() | generation._get_default_generation_params()
    return list(transformers.PreTrainedConfig().to_dict()), defaults
