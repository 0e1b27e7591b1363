"""A Hugging Face folder or hub model, in our terms. Nothing in it is executed."""

import contextlib
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any

import jax

from jaxformer import storage
from jaxformer.core.errors import UserError
from jaxformer.core.record import digest
from jaxformer.core.validate import Flat
from jaxformer.data.files import identify
from jaxformer.models.config import Head
from jaxformer.models.fields import model_config
from jaxformer.pretrained.hf import ARCHITECTURES, hub
from jaxformer.pretrained.hf.architecture import (
    GENERATION,
    PREPROCESSOR,
    Architecture,
    HfConfig,
    Tensor,
    not_understood,
)
from jaxformer.pretrained.hf.pooling import read_pooling
from jaxformer.pretrained.hf.tensors import Shape, Stored, weight_files
from jaxformer.tokenization.files import read_folder


class Imported:
    """Making one reads the settings and the tokenizer. The weights wait until they are asked for."""

    def __init__(self, spec: str, folder: Path, hub_id: str | None = None) -> None:
        self.spec, self.folder, self.hub_id = spec, folder, hub_id
        with self._naming():
            self.theirs = storage.read_json(folder / "config.json") or {}
            self.architecture = architecture = _architecture_of(self.theirs)
            self.theirs |= _beside(folder)
            pooling = read_pooling(folder)
            self.head: Head = "embedding" if pooling else _head_of(architecture, self.theirs)
            self.labels = _labels_of(self.theirs, self.head)
            try:
                self.fields = under_model(architecture.read(self.theirs) | (pooling or {}))
            except (TypeError, AttributeError) as error:
                raise UserError(f"config.json has a value of the wrong kind ({error}).") from None
            self.model = model_config(self.fields, self.head)
            if self.head == "vocabulary" and architecture.head_activation not in (
                None,
                self.model.activation.option_name,
            ):
                raise not_understood("a language model's head beside hidden_act", self.theirs["hidden_act"], "gelu")
            self.tokenizer_model = read_folder(folder, self.theirs.get("bos_token_id"), self.theirs.get("eos_token_id"))
            # Its other settings are not taken: generation is greedy unless the user says otherwise.
            ends = ((self.theirs.get("text_config") or {}) | self.theirs | self.theirs[GENERATION]).get("eos_token_id")
            self.stop_tokens = tuple(id_ for id_ in (ends if isinstance(ends, list) else [ends]) if type(id_) is int)
            self.dtype = self.theirs.get("dtype") or self.theirs.get("torch_dtype")
            self.max_tokens = (storage.read_json(folder / "sentence_bert_config.json") or {}).get("max_seq_length")

    @cached_property
    def files(self) -> list[Path]:
        folder = hub.fetch(self.hub_id, self.folder.name, weights=True) if self.hub_id else self.folder
        with self._naming():
            return weight_files(folder)

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        with self._naming():
            return {path: self._stored.shape_of(tensor) for path, tensor in self._tensors.items()}

    def read(self, wanted: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        return self._stored.on_devices(self._tensors, wanted)

    def identity(self, cache: Path) -> dict[str, str]:
        if self.hub_id:
            return {"commit": self.folder.name}
        hashes = [file.sha256 for file in identify({file: storage.stamp_of(file) for file in self.files}, cache)]
        return {"sha256": digest([hashes, self.fields, self.labels])}

    def address(self) -> str:
        return f"{self.hub_id}@{self.folder.name}" if self.hub_id else str(storage.absolute(self.folder))

    @cached_property
    def _stored(self) -> Stored:
        return Stored(self.files, (f"{self.architecture.prefix}.", self.architecture.prefix_under(self.head)))

    @cached_property
    def _tensors(self) -> dict[str, Tensor]:
        architecture, stored = self.architecture, self._stored
        present, copies = set(stored.shapes), dict(architecture.copies)
        embedding = str(architecture.body.get("embedding"))
        if self.model.tie_embeddings:
            copies[architecture.readout] = embedding
        for copy, original in copies.items():
            if copy in present and original not in present:
                stored.alias(original, copy)
            elif copy in present and not stored.equal(copy, original):
                raise UserError(f"Its settings make {copy} the same as {original}, but the stored values differ.")
            present = (present - {copy}) | ({original} if copy in present else set())
        if (
            self.theirs.get("tie_word_embeddings")
            and not self.model.tie_embeddings
            and embedding in present
            and architecture.readout not in present
        ):
            stored.alias(architecture.readout, embedding)
            present.add(architecture.readout)

        tensors: dict[str, Tensor] = {}
        for table in (
            architecture.body,
            architecture.heads.get(self.head, {}),
            architecture.heads.get("vocabulary", {}),
        ):
            for path, tensor in architecture.tensors(table, self.model, self.theirs):
                if present >= set(tensor.names) and tensor not in tensors.values():
                    tensors[path] = tensor
        left = present - {name for tensor in tensors.values() for name in tensor.names}
        if unknown := sorted(name for name in left if not any(fnmatchcase(name, each) for each in architecture.unused)):
            raise UserError(
                f"It has {len(unknown)} weights that a {architecture.model_type} with these settings has no place for:"
                f" {', '.join(unknown[:4])}."
            )
        return tensors

    @contextlib.contextmanager
    def _naming(self) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            raise UserError(str(error) if str(error).startswith(self.spec) else f"{self.spec}: {error}") from None


def under_model(fields: Flat) -> Flat:
    return {f"model.{path}": value for path, value in fields.items()}


def _beside(folder: Path) -> HfConfig:
    """transformers 5 keeps a processor's part within the processor's own file."""
    processor = storage.read_json(folder / "processor_config.json") or {}
    front = processor.get("image_processor") or processor.get("feature_extractor")
    return {
        PREPROCESSOR: front or storage.read_json(folder / PREPROCESSOR) or {},
        GENERATION: storage.read_json(folder / GENERATION) or {},
    }


def _architecture_of(theirs: HfConfig) -> Architecture:
    if not theirs:
        raise UserError("It has no config.json, so it is neither a run nor a Hugging Face model.")
    if "auto_map" in theirs or "custom_pipelines" in theirs:
        raise UserError("config.json names Python code that comes with the model, and jaxformer runs none.")
    if theirs.get("model_type") not in list(ARCHITECTURES):
        raise not_understood("model_type", theirs.get("model_type"), *ARCHITECTURES)
    return ARCHITECTURES[theirs["model_type"]]


def _head_of(architecture: Architecture, theirs: HfConfig) -> Head:
    names: Any = theirs.get("architectures") or [next(iter(architecture.classes))]
    if not isinstance(names, list) or names[0] not in list(architecture.classes):
        raise not_understood("architectures", names, *architecture.classes)
    return architecture.classes[names[0]]


def _labels_of(theirs: HfConfig, head: Head) -> tuple[str, ...]:
    """One output is a score, and has no label."""
    names = theirs.get("id2label") or {
        str(id_): f"LABEL_{id_}" for id_ in range(theirs.get("num_labels") or theirs.get("_num_labels") or 2)
    }
    if head not in ("sequence", "token") or len(names) == 1:
        return ()
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        raise not_understood("id2label", names)
    labels = [str(names[str(id_)]) for id_ in range(len(names))]
    counts = Counter(labels)  # ImageNet has a crane that flies and one that lifts.
    return tuple(f"{label} ({id_})" if counts[label] > 1 else label for id_, label in enumerate(labels))
