"""The Python that loads an exported adapter with PEFT.

transformers takes the labels, the dtype and the end tokens from an adapter's base. A config.json beside the adapter
cannot supply them, since transformers would then look for a whole model's weights there.
"""

from dataclasses import dataclass
from typing import Any

from jaxformer.checkpoints.usage import Usage
from jaxformer.models.config import ModelConfig
from jaxformer.pretrained.hf.classifiers import write_classifier
from jaxformer.pretrained.hf.decoding import write_generation
from jaxformer.pretrained.hf.peft_files import SETTINGS, split_revision

EXPORTED_BASE = "exported-base"


@dataclass(frozen=True)
class LoadingCode:
    """It defines `model`, and `tokenizer` or `processor` if the model has one."""

    model: ModelConfig
    usage: Usage
    folder: str
    base: str  # Its hub id and revision, or its folder.
    base_is_run: bool  # Or an adapter. transformers can open neither.
    hf_class: str
    has_tokenizer: bool
    pad: int | None  # The id that the tokenizer pads with. None: the base's holds.
    eos: int | None  # Likewise, the id that ends a text.
    resizes_classifier: bool  # The base has a classifier with another number of outputs.
    quantization: str

    def text(self) -> str:
        is_embedder = self.model.head == "embedding" and self.has_tokenizer and not self.model.family.modality
        lines = self._of_sentence_transformers() if is_embedder else self._of_peft()
        if self.quantization != "none":
            lines += [f"# It was trained on a base in {self.quantization}, so its outputs differ on this one."]
        return "\n".join(lines)

    def _of_sentence_transformers(self) -> list[str]:
        lines = ["from sentence_transformers import SentenceTransformer", ""]
        if self.base_is_run:
            lines += [f"# Export {self.base!r}, and name that folder as base_model_name_or_path in {SETTINGS}."]
        return [*lines, f"model = SentenceTransformer({self.folder!r}, model_kwargs={{'dtype': 'float32'}})"]

    def _of_peft(self) -> list[str]:
        name, revision = (EXPORTED_BASE, None) if self.base_is_run else split_revision(self.base)
        origin = [repr(name), *([f"revision={revision!r}"] if revision else [])]
        lines = ["import transformers", "from peft import PeftModel", ""]
        if self.base_is_run:
            lines += [f"# First run: jaxformer export {self.base!r} {EXPORTED_BASE}"]
        if self.model.family.modality:
            lines += [f"processor = transformers.AutoProcessor.from_pretrained({', '.join(origin)})"]
        elif self.has_tokenizer:
            lines += [f"tokenizer = transformers.AutoTokenizer.from_pretrained({self.folder!r})"]
        arguments = [*origin, *(f"{key}={value!r}" for key, value in self._options().items())]
        lines += [f"base = transformers.{self.hf_class}.from_pretrained(", *(f"    {x}," for x in arguments), ")"]
        return [*lines, *self._changes_to_base(), f"model = PeftModel.from_pretrained(base, {self.folder!r})"]

    def _options(self) -> dict[str, Any]:
        options = {"dtype": "float32"} | write_classifier(self.model, self.usage.regresses, {})
        if self.model.head == "sequence":
            options.setdefault("problem_type", None)  # The base may have one.
        return options | ({"ignore_mismatched_sizes": True} if self.resizes_classifier else {})

    def _changes_to_base(self) -> list[str]:
        model, lines = self.model, []
        if self.pad is not None and not model.family.modality:
            if self.pad >= (model.vocab_size or 0):
                lines += [
                    f"base.resize_token_embeddings({self.pad + 1}, mean_resizing=False)  # For the padding token."
                ]
            if model.head == "sequence" and model.family.causal:  # It classifies at the last token that is not this.
                lines += [f"base.config.get_text_config().pad_token_id = {self.pad}"]
        if model.is_autoregressive:
            learnt = write_generation({}, {"eos_token_id": self.eos}, self.usage._replace(generation="{}"))
            lines += [f"base.generation_config.{key} = {value!r}" for key, value in learnt.items()]
        return lines


def readme(code: str) -> str:
    return (
        "---\nlibrary_name: peft\n---\n\n# A LoRA adapter\n\n"
        "Load it as below, with this folder's path. `AutoPeftModel` and `pipeline`, given only the path, would take\n"
        f"the labels, the dtype and the end tokens from the base model.\n\n```python\n{code}\n```\n"
    )
