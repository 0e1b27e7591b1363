"""More calls for peer.py: tokenizers that transformers trains and saves, and what AutoTokenizer makes of a folder."""

import transformers
from transformers.models.auto import tokenization_auto


def save(folder, name, model_type, texts, **settings):
    kind = getattr(transformers, name)
    kind(**settings).train_new_from_iterator([texts], 330, show_progress=False).save_pretrained(folder)
    transformers.AutoConfig.for_model(model_type).save_pretrained(folder)


def read(folder, texts, seconds, marked=()):
    """Ids and types of the texts and of the pairs, the texts decoded again, and the ids of the `marked` ones."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = []
    for found in tokenizer(texts), tokenizer(texts, seconds):
        types = found.get("token_type_ids") or [[0] * len(ids) for ids in found["input_ids"]]
        rows += zip(found["input_ids"], types, strict=True)
    bare = tokenizer(texts, add_special_tokens=False)["input_ids"]
    return {
        "ids": [ids for ids, _ in rows],
        "types": [types for _, types in rows],
        "bare": bare,
        "text": [tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=False) for ids in bare],
        "marked": [tokenizer(text, add_special_tokens=False)["input_ids"] for text in marked],
    }


def usual_classes(model_types):
    return {name: tokenization_auto.TOKENIZER_MAPPING_NAMES.get(name) for name in model_types}
