"""What the tests of embedding models and cross-encoders ask of sentence-transformers."""

from pathlib import Path

import datasets
import peft
import sentence_transformers as st
import torch
import transformers
from sentence_transformers.cross_encoder.losses import BinaryCrossEntropyLoss
from sentence_transformers.sentence_transformer import modules
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

ONE_STEP = {"max_steps": 1, "learning_rate": 0.05, "report_to": "none", "save_strategy": "no", "use_cpu": True}


def make_base(folder, words):
    torch.manual_seed(0)
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), max_position_embeddings=32, initializer_range=0.3, **sizes
    )
    transformers.BertModel(config).save_pretrained(folder)
    transformers.BertTokenizer(vocab={word: id_ for id_, word in enumerate(vocabulary)}).save_pretrained(folder)


def train_embedder(base, folder, texts, limit=None, pooling=None, unit=False, dense=(), lora=False, **options):
    torch.manual_seed(0)
    parts = [modules.Transformer(base), modules.Pooling(16, **(pooling or {}))]
    parts += [modules.Dense(*arguments) for arguments in dense]
    model = st.SentenceTransformer(modules=parts + ([modules.Normalize()] if unit else []), device="cpu", **options)
    if limit:
        model.max_seq_length = limit
    if lora:
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["query", "value"]))
    pairs = datasets.Dataset.from_dict({"anchor": texts, "positive": texts[::-1]})
    arguments = st.SentenceTransformerTrainingArguments(str(Path(folder).with_name("scratch")), **ONE_STEP)
    st.SentenceTransformerTrainer(model, arguments, pairs, loss=MultipleNegativesRankingLoss(model)).train()
    model.save(folder, create_model_card=False)


def embeddings(folder, texts):
    model = st.SentenceTransformer(folder, device="cpu")
    found = {None: model.encode(texts), "query": model.encode_query(texts), "document": model.encode_document(texts)}
    found |= {name: model.encode(texts, prompt_name=name) for name in model.prompts.keys() - found.keys()}
    return {
        "vectors": found,
        "search": model.similarity(found["query"], found["document"]).numpy(),
        "pairs": model.similarity_pairwise(found[None], found[None][::-1].copy()).numpy(),
        "settings": (model.max_seq_length, model.prompts, model.default_prompt_name, model.similarity_fn_name),
    }


def train_cross_encoder(base, folder, texts, limit):
    torch.manual_seed(0)
    model = st.CrossEncoder(base, num_labels=1, max_length=limit, activation_fn=torch.nn.Identity(), device="cpu")
    labels = [float(place % 2) for place in range(len(texts))]
    pairs = datasets.Dataset.from_dict({"query": texts, "passage": texts[::-1], "label": labels})
    arguments = st.CrossEncoderTrainingArguments(str(Path(folder).with_name("scratch")), **ONE_STEP)
    st.CrossEncoderTrainer(model, arguments, pairs, loss=BinaryCrossEntropyLoss(model)).train()
    model.save(folder, create_model_card=False)


def scores(folder, firsts, seconds):
    return st.CrossEncoder(folder, device="cpu").predict(list(zip(firsts, seconds, strict=True)))
