"""A LoRA adapter in PEFT's format, checked against its base."""

from fnmatch import fnmatchcase
from pathlib import Path

import jax

from jaxformer import storage
from jaxformer.checkpoints import bases
from jaxformer.core.errors import UserError
from jaxformer.core.record import digest
from jaxformer.data.files import identify
from jaxformer.models import heads
from jaxformer.models.fields import model_config
from jaxformer.models.params import param_infos
from jaxformer.pretrained.hf.choosing import choose
from jaxformer.pretrained.hf.classifiers import without_closing_padding
from jaxformer.pretrained.hf.hf_model import hf_model_of
from jaxformer.pretrained.hf.importing import Imported
from jaxformer.pretrained.hf.peft_arrays import READOUT, PeftArrays
from jaxformer.pretrained.hf.peft_files import MERGE, SETTINGS, WEIGHTS, PeftFiles
from jaxformer.pretrained.model import Pretrained
from jaxformer.tokenization.files import read_folder, settings_of
from jaxformer.tokenization.tokenizer import default_template


def base_named(spec: str, folder: Path) -> str:
    """Of an adapter that jaxformer exported, the run's copy of the base comes first, since nothing prunes that."""
    if kept := bases.kept_in(folder).get("base"):
        return kept.address
    settings = storage.read_json(folder / SETTINGS) or {}
    if not isinstance(name := settings.get("base_model_name_or_path"), str) or not name:
        raise UserError(f"{spec} does not say what its base is. Name that with --config.model.pretrained=MODEL.")
    return f"{name}@{settings['revision']}" if settings.get("revision") else name


class PeftAdapter:
    """A PEFT folder as `Weights`, with its head, labels and tokenizer, and the paths that it takes from its base."""

    def __init__(self, spec: str, folder: Path, base: Pretrained) -> None:
        self.spec, self.folder, self._base = spec, folder, base
        self._files = files = PeftFiles(spec, folder)
        self.settings, self.notes = files.settings, files.notes
        self.quantization = self.notes.get("quantization", "none")
        # The tokenizer that we export is for transformers. It is made from the base's, with a run's template beside it.
        self._tokenizer_of_base = bool(self.notes.get("sha256") or self.notes.get("tokenizer_of_base"))
        has_template = not self._tokenizer_of_base or (folder / "chat_template.jinja").exists()
        self.chat_template = default_template(settings_of(folder)) if has_template else None
        kind = base.model_type or choose(model_config(base.fields, base.head), 1, None)[0].option_name
        self.head = files.head(hf_model_of(kind), base.head)
        self._arrays = arrays = PeftArrays(files, base, self.head)
        self.fields, self.model = arrays.fields, arrays.model
        self.shapes, self.constants = arrays.shapes, arrays.constants

        outputs = self.shapes.get("classifier/kernel", (len(base.labels) or 1,))[-1]
        named = self.notes.get("labels") or (base.labels if self.head == base.head else ())
        has_labels = self.head in ("sequence", "token") and outputs > 1
        numbered = [f"LABEL_{id_}" for id_ in range(outputs)] if has_labels else []
        self.labels = tuple(named if len(named) == len(numbered) else numbered)
        needed = set(param_infos(self.model))
        is_bare_body = self.head == "embedding" and self.settings.get("auto_mapping") and base.head == "vocabulary"
        if is_bare_body and self.model.vocab_size == base.fields.get("model.vocab_size"):
            # A run that trains it on as a language model borrows the base's head.
            needed.update(base.weights.shapes if base.weights else ())
        self.base_paths = frozenset(base.offers(self.head, self.labels).keys() & needed - self.shapes.keys())
        self._check()

    def _check(self) -> None:
        files, hf_model, infos = self._files, self._arrays.hf_model, param_infos(self.model)
        ignored = hf_model.ignored_weights
        if self.head == "embedding":  # It may have been trained within a language model.
            ignored += tuple(f"{name}*" for name in hf_model.head_weights.get("vocabulary", {}).values())
        for name in sorted(files.keys.keys() - self._arrays.used):
            if not any(fnmatchcase(name, pattern) for pattern in ignored):
                raise UserError(f"{self.spec} holds {files.keys[name]}. {self._why_unknown(name)}")
        if not self.shapes:
            raise UserError(f"{self.spec} is damaged: its file has no weight of this model.")
        for path, prefix, tensor in self._arrays.places:
            is_promised = files.is_replaced(prefix + tensor.names[0]) and (path == READOUT or path in infos)
            is_saved = path in self.shapes or (path == READOUT and tensor.names[0] in files.keys)
            if is_promised and not is_saved and (not self.notes or path == "classifier/kernel"):
                raise UserError(f"{self.spec} is damaged: its settings promise {path}, and its file has none.")
        for path in (path.replace("lora_scale", "kernel") for path in self.constants):
            if heads.is_head(path) and path not in self.base_paths | self.shapes.keys():
                raise UserError(
                    f"{self.spec} updates {path}, which {self._base.spec} lacks: it started at random, and peft did not"
                    " save it. Train with that module in modules_to_save."
                )

    def _why_unknown(self, name: str) -> str:
        tables = self._arrays.hf_model.head_weights.items()
        owners = [head for head, table in tables if name.startswith(tuple(f"{x}." for x in table.values()))]
        if owners and self.head not in owners:
            return f"That is of a {owners[0]} head, and this is a {self.head} head. Set task_type in its {SETTINGS}."
        if ".experts." in name:
            return f"jaxformer reads no adapter of experts. {MERGE}"
        modules = [tensor.names[0].removesuffix("weight") for _, _, tensor in self._arrays.places]
        if ".lora_" in name and name.rpartition("lora_")[0] in modules:
            return f"jaxformer has no such update of that module. {MERGE}"
        return (
            f"{self._base.spec} has no such weight, so the adapter is for another base, or was trained within a"
            " larger model. Name its base with --config.model.pretrained=MODEL."
        )

    def tokenizer_model(self) -> bytes | None:
        """The tokenizer that was saved beside it, which may have more tokens. A run of ours used its base's."""
        if self._tokenizer_of_base:
            return None
        hf_config = self._base.weights.hf_config if isinstance(self._base.weights, Imported) else {}
        rows = self.model.vocab_size if self._arrays.hf_model.has_spare_tokens else None
        found = read_folder(self.folder, hf_config.get("bos_token_id"), hf_config.get("eos_token_id"), rows)
        if found and self.head == "sequence" and self.model.family.pooling == "last":
            return without_closing_padding(found, (hf_config.get("text_config") or hf_config).get("pad_token_id"))
        return found

    def read(self, shapes: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        return self._arrays.read(shapes)

    def identity(self, cache: Path) -> dict[str, str]:
        [file] = identify({self.folder / WEIGHTS: storage.stamp_of(self.folder / WEIGHTS)}, cache)
        return {"sha256": digest([file.sha256, self.settings])}

    def address(self) -> str:
        return str(storage.absolute(self.folder))
