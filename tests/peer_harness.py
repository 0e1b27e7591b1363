"""lm-evaluation-harness on local tasks. `responses` runs in either environment, and the rest in peer.py's."""

from unittest import mock


def responses(kind, settings, folder, tasks, **options):
    """For each task, every request's arguments with its response, and the task's scores."""
    import lm_eval
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=folder, include_defaults=False)
    found = lm_eval.simple_evaluate(
        kind, settings, tasks, device="cpu", task_manager=manager, bootstrap_iters=0, **options
    )
    return {
        task: (
            [
                (asked, given)
                for each in samples
                for asked, (given,) in zip(each["arguments"], each["resps"], strict=True)
            ],
            {name: score for name, score in found["results"][task].items() if isinstance(score, float)},
        )
        for task, samples in found["samples"].items()
    }


def hflm_responses(*arguments, **options):
    """HFLM calls tie_weights() on the loaded model, which in transformers 5 overwrites Flan-T5's own readout."""
    from transformers import PreTrainedModel, T5ForConditionalGeneration

    def only_while_loading(model, **how):
        if how:
            PreTrainedModel.tie_weights(model, **how)

    with mock.patch.object(T5ForConditionalGeneration, "tie_weights", only_while_loading):
        return responses("hf", *arguments, **options)


def decoded(folder, text):
    """The text's ids, and what HFLM would decode them to."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(text)
    return ids, tokenizer.decode(ids, skip_special_tokens=True)


def save(folder, name, tokenizer_class, texts, shape, tokenizer_settings, template, generation):
    """A model with random weights, and a tokenizer that is trained on the texts."""
    import torch
    import transformers

    tokenizer = getattr(transformers, tokenizer_class)(**tokenizer_settings)
    tokenizer = tokenizer.train_new_from_iterator([texts], 330, show_progress=False)
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    ids = {f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "eos", "pad")}
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    model = kind(kind.config_class(**{"vocab_size": len(tokenizer)} | ids | shape))
    for weight in model.parameters():
        weight.data.normal_(float(weight.ndim == 1), 0.3)
    model.generation_config.update(**generation)
    model.save_pretrained(folder)
