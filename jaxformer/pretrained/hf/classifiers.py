"""What config.json says of a classifier: its labels, its kind of problem, and the token at which a decoder reads."""

import json
from collections import Counter

from jaxformer.core.validate import Flat
from jaxformer.models.config import Head, ModelConfig
from jaxformer.pretrained.hf.keys import HfConfig, unsupported
from jaxformer.tokenization.portable import PortableTokenizer, set_template

SINGLE_LABEL, MULTI_LABEL, REGRESSION = "single_label_classification", "multi_label_classification", "regression"


def labels_of(hf_config: HfConfig, head: Head) -> tuple[str, ...]:
    """One output is a score, and has no label, unless it was trained as one of any number of labels."""
    names = hf_config.get("id2label") or {
        str(id_): f"LABEL_{id_}" for id_ in range(hf_config.get("num_labels") or hf_config.get("_num_labels") or 2)
    }
    if head not in ("sequence", "token"):
        return ()
    if not isinstance(names, dict) or (len(names) > 1 and names.keys() != set(map(str, range(len(names))))):
        raise unsupported("id2label", names)
    if len(names) == 1:
        is_label = head == "sequence" and hf_config.get("problem_type") == MULTI_LABEL
        return tuple(map(str, names.values())) if is_label else ()
    labels = [str(names[str(id_)]) for id_ in range(len(names))]
    counts = Counter(labels)  # ImageNet has a crane that flies and one that lifts.
    return tuple(f"{label} ({id_})" if counts[label] > 1 else label for id_, label in enumerate(labels))


def read_problem(hf_config: HfConfig, head: Head, labels: tuple[str, ...]) -> Flat:
    """transformers sets problem_type at the first labelled batch. Only its sequence and image classifiers read it."""
    problem = hf_config.get("problem_type") if head == "sequence" else None
    if problem not in (None, SINGLE_LABEL, MULTI_LABEL, REGRESSION):
        raise unsupported("problem_type", problem, SINGLE_LABEL, MULTI_LABEL, REGRESSION)
    if problem == REGRESSION and labels:  # A softmax would turn its numbers into probabilities that mean nothing.
        raise unsupported("problem_type", problem, beside=f"{len(labels)} outputs")
    return {"multi_label": True} if problem == MULTI_LABEL else {}


def write_classifier(model: ModelConfig, regresses: bool, source: HfConfig) -> HfConfig:
    """`source` has the keys that the model came with. It spells a score's name, and labels that repeat."""
    if model.head not in ("sequence", "token"):
        return {}
    problem = MULTI_LABEL if model.multi_label else SINGLE_LABEL if model.labels else None
    # `pipeline` puts a lone score through a sigmoid, unless it is told that this is a regression.
    problem = problem or (REGRESSION if regresses else None)
    names = dict(enumerate(model.labels or ("LABEL_0",)))
    if source.get("id2label") and labels_of(source, model.head) == model.labels:
        names = {int(id_) if id_.isdecimal() else 0: name for id_, name in source["id2label"].items()}
    written: HfConfig = {"id2label": names, "label2id": {name: id_ for id_, name in names.items()}}
    return written | ({"problem_type": problem} if problem and model.head == "sequence" else {})


def without_closing_padding(tokenizer_model: bytes, pad: object) -> bytes:
    """transformers' decoders classify at the last token whose id is not `pad`, and ours at the last of all.

    Many are trained with the end token as padding. If the tokenizer closes each text with it, they never read it.
    """
    tokenizer = PortableTokenizer(tokenizer_model)
    single, pair = tokenizer.template(False), tokenizer.template(True)
    if single.after[-1:] != (pad,):
        return tokenizer_model
    while single.after[-1:] == (pad,):
        single = single._replace(after=single.after[:-1])
    while pair.after[-1:] == (pad,):
        pair = pair._replace(after=pair.after[:-1])
    set_template(inner := tokenizer.portable(), single, pair)
    content = json.loads(tokenizer_model)  # As a difference from the file, which a run from before it goes without.
    found = {key: part for key, part in content.get("rebuilt", {}).items() if key != "types"}
    found["post_processor"] = json.loads(inner.to_str())["post_processor"]
    return json.dumps(content | {"rebuilt": found}).encode()
