"""Scores by transformers on PyTorch, from the raw files. It knows nothing of jaxformer, and checks and races it."""

import collections
import csv
import functools
import json
import math
import re
import string

import torch
import transformers
from scipy import stats
from torch_peer import compiled_blocks, compiled_decoding, serve

transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
BATCH = 16


@functools.lru_cache(1)
def _load(model, kind, tune=compiled_blocks):
    loaded = getattr(transformers, f"AutoModel{kind}").from_pretrained(model, dtype=torch.float32).eval()
    return tune(loaded.requires_grad_(False)), transformers.AutoTokenizer.from_pretrained(model)


def _batches(rows):
    """Sorted by length, and padded on the right only as far as each batch needs."""
    order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
    for start in range(0, len(order), BATCH):
        chosen = order[start : start + BATCH]
        ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(rows[index]) for index in chosen], batch_first=True)
        mask = torch.arange(ids.shape[1]) < torch.tensor([len(rows[index]) for index in chosen])[:, None]
        yield chosen, {"input_ids": ids, "attention_mask": mask.long()}


def _lines(path):
    with open(path, encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def _table(path, **options):
    with open(path, encoding="utf-8", newline="") as file:
        return list(csv.reader(file, **options))


def last_word(model, path, limit=None):
    network, tokenizer = _load(model, "ForCausalLM")
    texts = [record["text"] for record in _lines(path)[:limit]]
    rows = tokenizer(texts)["input_ids"]
    starts = [len(ids) for ids in tokenizer([text.rpartition(" ")[0].rstrip() for text in texts])["input_ids"]]
    right = nats = 0
    for chosen, inputs in _batches([ids[:-1] for ids in rows]):
        hidden = network.base_model(**inputs, use_cache=False).last_hidden_state
        # The vocabulary is scored only where it is needed.
        own = [hidden[row, starts[index] - 1 : len(rows[index]) - 1] for row, index in enumerate(chosen)]
        for index, logits in zip(chosen, network.lm_head(torch.cat(own)).split(list(map(len, own))), strict=True):
            target = torch.tensor(rows[index][starts[index] :])
            right += bool((logits.argmax(-1) == target).all())
            nats += torch.nn.functional.cross_entropy(logits, target, reduction="sum").item()
    return {"accuracy": right / len(rows), "perplexity": math.exp(nats / len(rows))}


def perplexity(model, path, limit=None, window=1024, stride=512):
    network, tokenizer = _load(model, "ForCausalLM")
    with open(path, encoding="utf-8") as file:
        ids = tokenizer(file.read(), return_tensors="pt")["input_ids"]
    nats, scored = 0.0, 1
    for start in range(0, ids.shape[1], stride):
        labels = (inputs := ids[:, start : start + window]).clone()
        labels[:, : scored - start] = -100
        if count := start + inputs.shape[1] - scored:
            nats += network(inputs, labels=labels, use_cache=False).loss.item() * count
        scored += count
    return {"perplexity": math.exp(nats / (scored - 1))}


def classify(model, path, limit=None):
    network, tokenizer = _load(model, "ForSequenceClassification")
    records, right = _table(path, delimiter="\t", quoting=csv.QUOTE_NONE)[1:][:limit], 0
    for chosen, inputs in _batches(tokenizer([text for text, _ in records])["input_ids"]):
        best = network(**inputs).logits.argmax(-1).tolist()
        right += sum(label == int(records[index][1]) for index, label in zip(chosen, best, strict=True))
    return {"accuracy": right / len(records)}


def _embed(model, texts):
    network, tokenizer = _load(model, "")
    vectors = torch.zeros(len(texts), network.config.hidden_size)
    for chosen, inputs in _batches(tokenizer(texts, truncation=True, max_length=256)["input_ids"]):
        vectors[chosen] = (network(**inputs).last_hidden_state * inputs["attention_mask"][..., None]).sum(1)
    return torch.nn.functional.normalize(vectors)


def similarity(model, path, limit=None):
    first, second, scores = map(list, zip(*_table(path)[:limit], strict=True))
    cosines = (_embed(model, first) * _embed(model, second)).sum(-1)
    return {"spearman": float(stats.spearmanr(cosines, list(map(float, scores))).statistic)}


def retrieval(model, path, limit=None):
    corpus, relevant = _lines(f"{path}/corpus.jsonl"), collections.defaultdict(set)
    for query, document, _ in _table(f"{path}/qrels/test.tsv", delimiter="\t")[1:]:
        relevant[query].add(document)
    queries = [query for query in _lines(f"{path}/queries.jsonl") if query["_id"] in relevant][:limit]
    documents = _embed(model, [f"{each['title']} {each['text']}".strip() for each in corpus])
    gains, total = [1 / math.log2(rank + 2) for rank in range(10)], 0.0
    for query, cosines in zip(queries, _embed(model, [each["text"] for each in queries]) @ documents.T, strict=True):
        wanted, best = relevant[query["_id"]], cosines.topk(10).indices
        found = sum(gain for gain, index in zip(gains, best, strict=True) if corpus[index]["_id"] in wanted)
        total += found / sum(gains[: len(wanted)])
    return {"ndcg@10": total / len(queries)}


def span_qa(model, path, limit=None):
    network, tokenizer = _load(model, "ForQuestionAnswering")
    with open(path, encoding="utf-8") as file:
        paragraphs = [paragraph for article in json.load(file)["data"] for paragraph in article["paragraphs"]]
    questions = [(asked, paragraph["context"]) for paragraph in paragraphs for asked in paragraph["qas"]][:limit]

    def words(text):
        return re.sub(r"\b(a|an|the)\b", " ", "".join(c for c in text.lower() if c not in string.punctuation)).split()

    exact = f1 = 0.0
    for asked, context in questions:
        question = tokenizer(asked["question"], add_special_tokens=False)["input_ids"]
        read = tokenizer(context, add_special_tokens=False, return_offsets_mapping=True)
        size, spans = 512 - 3 - len(question), []
        for start in range(0, len(read["input_ids"]), size - round(0.33 * size)):
            window = read["input_ids"][start : start + size]
            ids = [tokenizer.cls_token_id, *question, tokenizer.sep_token_id, *window, tokenizer.sep_token_id]
            output = network(torch.tensor([ids]))
            starts, ends = (logits[0, len(question) + 2 : -1] for logits in (output.start_logits, output.end_logits))
            scores = (starts[:, None] + ends + 1000).triu().tril(29)
            first, last = divmod(scores.argmax().item(), len(window))
            spans.append((scores.max().item(), start + first, start + last))
            if start + size >= len(read["input_ids"]):
                break
        _, first, last = max(spans)
        ours = words(context[read["offset_mapping"][first][0] : read["offset_mapping"][last][1]])
        references = [words(answer["text"]) for answer in asked["answers"]]
        shared = [sum((collections.Counter(ours) & collections.Counter(each)).values()) for each in references]
        exact += ours in references
        f1 += max(2 * count / (len(ours) + len(each)) for count, each in zip(shared, references, strict=True))
    return {"exact_match": exact / len(questions), "f1": f1 / len(questions)}


def tag(model, path, limit, names):
    network, tokenizer = _load(model, "ForTokenClassification")
    with open(path, encoding="utf-8") as file:
        blocks = re.split(r"\n\s*\n", file.read().strip())[:limit]

    def entities(tags):
        found = []
        for place, (before, own) in enumerate(zip(["O", *tags], tags, strict=False)):
            if own != "O" and (own[0] == "B" or before[2:] != own[2:]):
                found.append([own[2:], place, place])
            elif own != "O":
                found[-1][2] = place
        return set(map(tuple, found))

    both = total = 0
    for block in blocks:
        words, tags = zip(*(line.split("\t") for line in block.split("\n")), strict=True)
        # A word that the tokenizer drops, such as a lone modifier, still needs a tag.
        words = [word if tokenizer.tokenize(word) else tokenizer.unk_token for word in words]
        inputs = tokenizer(words, is_split_into_words=True, return_tensors="pt")
        best, owners = network(**inputs).logits[0].argmax(-1).tolist(), inputs.word_ids()
        found = entities([network.config.id2label[best[owners.index(place)]] for place in range(len(words))])
        wanted = entities([tag if tag == "O" else tag[:2] + names[tag[2:]] for tag in tags])
        both, total = both + len(found & wanted), total + len(found) + len(wanted)
    return {"f1": 2 * both / total}


def generate(model, prompts, new_tokens):
    network, tokenizer = _load(model, "ForCausalLM", compiled_decoding)
    network.generation_config.eos_token_id = None
    inputs = tokenizer(prompts, return_tensors="pt")
    with torch.inference_mode():
        ids = network.generate(**inputs, max_new_tokens=new_tokens, do_sample=False, pad_token_id=0)
    return {"tokens": ids[:, inputs["input_ids"].shape[1] :].tolist()}


@functools.lru_cache(1)
def _with_front(model, kind, front):
    loaded = getattr(transformers, f"AutoModel{kind}").from_pretrained(model, dtype=torch.float32).eval()
    compiled_blocks(loaded.get_encoder() if loaded.config.is_encoder_decoder else loaded)
    return loaded, getattr(transformers, front).from_pretrained(model)


@torch.inference_mode()
def top_classes(model, files, batch):
    from PIL import Image

    (network, front), best = _with_front(model, "ForImageClassification", "ViTImageProcessorPil"), []
    for start in range(0, len(files), batch):
        images = [Image.open(file).convert("RGB") for file in files[start : start + batch]]
        best += network(**front(images, return_tensors="pt")).logits.argmax(-1).tolist()
    return {"outputs": best}


@torch.inference_mode()
def transcripts(model, files, batch):
    import soundfile

    (network, front), texts = _with_front(model, "ForSpeechSeq2Seq", "WhisperProcessor"), []
    for start in range(0, len(files), batch):
        waves = [soundfile.read(file, dtype="float32")[0] for file in files[start : start + batch]]
        ids = network.generate(**front(waves, sampling_rate=16000, return_tensors="pt"), language="en")
        texts += front.batch_decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
    return {"outputs": [text.strip() for text in texts]}


@functools.lru_cache(1)
def _with_lora(model):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="sdpa")
    network = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")).train()
    trained = [weight for weight in network.parameters() if weight.requires_grad]
    return compiled_blocks(network), trained, torch.optim.AdamW(trained, 0.0, fused=True)


def lora_step(model, rows):
    (network, trained, optimizer), ids = _with_lora(model), torch.tensor(rows)
    logits = network(ids[:, :-1], use_cache=False).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    return {"loss": loss.item(), "trained": sum(weight.numel() for weight in trained)}


@functools.lru_cache(1)
def _pipeline(model):
    pipeline = transformers.pipeline("text-classification", model, dtype=torch.float32, device="cpu")
    compiled_blocks(pipeline.model)
    return pipeline


def pipeline_labels(model, path, output, batch_size, limit=None):
    """From a CSV file to another, with the texts batched by their length in tokens."""
    with open(path, newline="") as file:
        rows = list(csv.DictReader(file))[:limit]
    classify = _pipeline(model)
    ordered = sorted(rows, key=lambda row: len(classify.tokenizer.encode(row["text"])))
    results = classify([row["text"] for row in ordered], batch_size=batch_size, truncation=True)
    for row, result in zip(ordered, results, strict=True):
        row |= {"prediction": result["label"], "confidence": result["score"]}
    with open(output, "w", newline="") as file:
        csv.writer(file).writerows([rows[0].keys(), *(row.values() for row in rows)])
    return {}


if __name__ == "__main__":
    scores = last_word, perplexity, classify, similarity, retrieval, span_qa, tag
    serve(*scores, generate, top_classes, transcripts, lora_step, pipeline_labels)
