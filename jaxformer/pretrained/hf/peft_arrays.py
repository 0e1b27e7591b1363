"""The tensors of a PEFT folder as arrays by our paths."""

import itertools
import re
from collections.abc import Callable
from functools import partial

import jax
import numpy as np

from jaxformer.core.errors import UserError
from jaxformer.core.validate import Flat
from jaxformer.models.config import Head
from jaxformer.models.fields import model_config
from jaxformer.models.params import param_infos
from jaxformer.parallel.mesh import one_device, sharding
from jaxformer.pretrained.hf import peft_tables
from jaxformer.pretrained.hf.choosing import choose
from jaxformer.pretrained.hf.names import WHOLE, HfTensor
from jaxformer.pretrained.hf.peft_files import ENDINGS, PeftFiles
from jaxformer.pretrained.hf.peft_tables import AdaptedTable
from jaxformer.pretrained.hf.tensors import Shape
from jaxformer.pretrained.model import Pretrained

READOUT = "readout/kernel"
_OF_STACKS = re.compile(r"\b(embed_tokens|shared)\.")


class PeftArrays:
    """The arrays that an adapter adds to its base, or has in place of the base's.

    `fields` are the base's, but where the adapter needs more tokens, a readout of its own, or biases.
    """

    def __init__(self, files: PeftFiles, base: Pretrained, head: Head) -> None:
        self.spec, self.settings, self.head = files.spec, files.settings, head
        self._files, self._base = files, base
        self.fields: Flat = dict(base.fields)
        self.model = model_config(base.fields, head)
        self.hf_model, hf_config = choose(self.model, 1, base.model_type)
        files.name_tensors(self.hf_model, head)
        # A file has the names of the transformers that wrote it.
        places = (self.hf_model.places(self.model, hf_config, renamed).items() for renamed in (False, True))
        self.places = [(path, prefix, tensor) for path, (prefix, tensor) in itertools.chain(*places)]

        self.shapes: dict[str, Shape] = {}
        self.constants: dict[str, float] = {}
        self._tensors: dict[str, HfTensor] = {}  # Read as they are stored.
        self._computed: dict[str, Callable[[], np.ndarray]] = {}
        self.used: set[str] = set()  # The tensors that have found a place.
        self._of_base = base.weights.shapes if base.weights else {}
        self._take_projections()
        self._take_tables()
        self._take_biases_of_updates()
        self.model = model_config(self.fields, self.head)

    def read(self, shapes: dict[str, jax.ShapeDtypeStruct]) -> dict[str, jax.Array]:
        arrays = self._files.stored.on_devices(self._tensors, {p: x for p, x in shapes.items() if p in self._tensors})
        for path in sorted(shapes.keys() - arrays.keys()):
            whole = np.ascontiguousarray(self._computed[path](), np.float32)
            arrays[path] = jax.make_array_from_callback(whole.shape, shapes[path].sharding, whole.__getitem__)
        return arrays

    def _take(self, path: str, name: str, how: HfTensor) -> None:
        self.used.add(name)
        # An embedding model of BERT's has a pooler, and one of T5's a decoder, which give nothing that we return.
        unused: tuple[str, ...] = () if self.head == "sequence" else ("pooler/",)
        unused += ("decoder/",) if self.model.family.has_source and self.head != "vocabulary" else ()
        if not path.startswith(unused):
            self._tensors[path] = how._replace(names=(self._files.needed(name),))
            self.shapes[path] = self._files.stored.shape_of(self._tensors[path])

    def _compute(self, path: str, shape: Shape, how: Callable[[], np.ndarray]) -> None:
        self._tensors.pop(path, None)
        self.shapes[path], self._computed[path] = shape, how

    def _modules(self) -> list[tuple[str, str, HfTensor]]:
        """Each `Linear`'s path, with its name in transformers."""
        found = [(path, x) for path, _, x in self.places if path.endswith("/kernel") and not x.stacked]
        found += [(READOUT, HfTensor((self.hf_model.readout,)))] if self.head == "vocabulary" else []
        return [(path.removesuffix("kernel"), x.names[0].removesuffix(".weight"), x) for path, x in found]

    def _take_projections(self) -> None:
        """Their updates, and every plain weight that is saved whole."""
        keys = self._files.keys
        # BERT has two names for its readout's bias, and computes with the one in the readout.
        for path, _, tensor in sorted(self.places, key=lambda place: place[0] == "readout/bias"):
            if tensor.names[0] in keys and not tensor.stacked:
                self._take("readout_bias" if path == "readout/bias" else path, tensor.names[0], tensor)
        for module, name, tensor in self._modules():
            if f"{name}.lora_A.weight" not in keys and f"{name}.lora_B.weight" not in keys:
                continue
            for leaf, ending in ENDINGS.items():
                # Projections that they keep in one matrix share an A, and each has its part of B.
                how = HfTensor((), transposed=leaf != "lora_magnitude", part=WHOLE if leaf == "lora_a" else tensor.part)
                if leaf != "lora_magnitude" or self.settings.get("use_dora"):
                    self._take(module + leaf, f"{name}.{ending}", how)
            if f"{module}lora_a" in self.shapes:
                self.constants[f"{module}lora_scale"] = self._files.scale(keys[f"{name}.lora_A.weight"])

    def _take_tables(self) -> None:
        files, model, modules, tables = self._files, self.model, {}, {}
        for path, _, tensor in self.places:
            is_table = path in ("embedding", "token_types") or path.endswith(("/table", "/positions"))
            if is_table and tensor.names[0].endswith(".weight") and path in self._of_base:
                modules[path] = tensor.names[0].removesuffix(".weight")
                tables[path] = AdaptedTable.of(files, modules[path], path == "embedding", tensor.skipped)
        origins = {path: path for path in (*tables, READOUT)}
        if self.head == "vocabulary" and "embedding" in tables:
            modules[READOUT] = self.hf_model.readout.removesuffix(".weight")
            tables[READOUT] = AdaptedTable.of(files, modules[READOUT], False)
            if model.tie_embeddings:
                origins[READOUT] = "embedding"
                first, last = peft_tables.tied_tables(files, modules["embedding"], modules[READOUT])
                tables |= {"embedding": first, READOUT: last}
                if first.equals(last, files) and "readout/lora_a" not in self.shapes:
                    del tables[READOUT]
                    self._tensors.pop(READOUT, None)
                    self.shapes.pop(READOUT, None)
                else:
                    self.fields["model.tie_embeddings"] = False
        self.used |= {f"{module}.{ending}" for module in modules.values() for ending in peft_tables.ENDINGS}
        if "embedding" not in tables:
            return
        self._check_both_stacks_agree(tables["embedding"])
        before = self._of_base["embedding"][0]
        tokens = self._tokens([tables[path] for path in ("embedding", READOUT) if path in tables], before)
        for path, table in tables.items():
            origin = origins[path]
            if origin not in self._of_base:  # The base has another head.
                continue
            of_base = self._of_base[origin][:: -1 if origin == READOUT else 1]
            shape = (tokens, *of_base[1:]) if path in ("embedding", READOUT) else of_base
            if table.changes or origin != path or shape != of_base:
                table.check(files, modules[path], shape, of_base)
                if not table.saved or table.update or table.indices or path not in self._tensors:
                    read = partial(self._table, path, table, origin, shape[0])
                    self._compute(path, shape[::-1] if path == READOUT else shape, read)
        if tokens != before:
            self.fields["model.vocab_size"] = tokens
            lacks_bias = self.head == "vocabulary" and "readout_bias" in self._of_base.keys() - self.shapes.keys()
            if lacks_bias and (tokens < before or self.hf_model.bias_buffer):  # As transformers resizes it.
                self._compute("readout_bias", (tokens,), lambda: _resized(self._from_base("readout_bias"), tokens))

    def _tokens(self, tables: list[AdaptedTable], before: int) -> int:
        """The size of the vocabulary, which resize_token_embeddings may have changed."""
        shown = [*(table.rows(self._files) for table in tables), self.shapes.get("readout/lora_b", (None,))[-1]]
        return next(filter(None, shown), max([before, *(index + 1 for table in tables for index in table.indices)]))

    def _check_both_stacks_agree(self, table: AdaptedTable) -> None:
        """T5 and BART have a module for each stack's embeddings, and a third. We have one table."""
        names = [name for name in self.hf_model.copies if name.endswith("embed_tokens.weight")]
        is_replaced = any(self._files.is_replaced(key) for key in self._files.stored.shapes if _OF_STACKS.search(key))
        of_one_stack = (table.indices and not self.model.tie_embeddings) or any(
            "embed_tokens" in name for name in map(str, self.settings.get("trainable_token_indices") or ())
        )
        if names and (table.update or is_replaced or of_one_stack):
            raise UserError(
                f"{self.spec} adapts the embeddings of an encoder-decoder, where peft keeps the encoder's apart from"
                " the decoder's. jaxformer has one table for both. Train it without the embeddings."
            )

    def _table(self, path: str, table: AdaptedTable, origin: str, rows: int) -> np.ndarray:
        def of_base() -> np.ndarray:
            return self._from_base(origin).T if origin == READOUT else self._from_base(origin)

        array = table.read(self._files, rows, of_base)
        return array.T if path == READOUT else array

    def _take_biases_of_updates(self) -> None:
        """Under lora_bias each B has a bias, which adds to the projection's. A base with none gets zeros."""
        if not self.settings.get("lora_bias"):
            return
        added, had = {}, param_infos(model_config(self.fields, self.head))
        for module, name, tensor in self._modules():
            self.used.add(name := f"{name}.lora_B.bias")
            if name.replace("B.bias", "A.weight") in self._files.keys and f"{module}lora_a" in self.shapes:
                path = "readout_bias" if module == "readout/" else f"{module}bias"
                bias = self._files.array(self._files.needed(name), HfTensor((), part=tensor.part))
                added[path] = self.constants[f"{module}lora_scale"] * bias
                if path not in had:
                    self.fields["model.readout_bias" if path == "readout_bias" else "model.bias"] = True
        infos = param_infos(model_config(self.fields, self.head))
        if homeless := added.keys() - infos.keys():
            raise UserError(f"{self.spec} has lora_bias=True, and this model can have no {min(homeless)}.")
        for path in infos.keys() - had.keys():
            self._compute(path, infos[path].shape, partial(np.zeros, infos[path].shape, np.float32))
        for path, bias in added.items():
            if path in self.shapes or path in self._of_base:
                saved = self._tensors.get(path)
                before = partial(self._files.array, saved.names[0], saved) if saved else partial(self._from_base, path)
                self._compute(path, bias.shape, partial(_plus, self._computed.get(path, before), bias))

    def _from_base(self, path: str) -> np.ndarray:
        like = jax.ShapeDtypeStruct(self._of_base[path], np.float32, sharding=sharding(one_device()))
        return np.asarray(self._base.read({path: like})[path])


def _resized(vector: np.ndarray, size: int) -> np.ndarray:
    return np.pad(vector[:size], (0, max(size - len(vector), 0)))


def _plus(read: Callable[[], np.ndarray], more: np.ndarray) -> np.ndarray:
    return read() + more
