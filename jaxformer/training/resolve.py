"""A config, completed from the models that it names."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from jaxformer.core.errors import UserError
from jaxformer.core.load import ConfigLike, load_config, typed_overrides, warn_of_unused, with_overrides
from jaxformer.core.settings import all_fields
from jaxformer.core.unset import unset_paths
from jaxformer.core.validate import flatten, validate
from jaxformer.pretrained.opening import Pretrained, open_model
from jaxformer.training.config import Config


def validated(config: ConfigLike, overrides: Mapping[str, Any] | None) -> Config:
    """A command's config, with a warning for each override that has no effect."""
    typed = resolve(load_config(config, overrides))
    warn_of_unused(overrides or {}, [typed])
    return typed


def resolve(config: ConfigDict, base: Pretrained | None = None) -> Config:
    """Validates a config, once its pretrained model has filled in the fields that were left. `base` stands for that."""
    if spec := flatten(config)["model.pretrained"]:
        base = base or open_model(spec)
        config = _inheriting(config, base, "")
    typed = validate(config)
    named = typed.objective.name.other_models(typed)
    others = {name: base if base and other == spec else open_model(other) for name, other in named.items()}
    if not (base and base.tokenizer_model) and (
        lender := next((o for o in others.values() if o.tokenizer_model), None)
    ):
        typed = validate(_inheriting(config, lender, "tokenizer."))
    return dataclasses.replace(typed, base=base, others=tuple(others.items()))


def _inheriting(config: ConfigDict, model: Pretrained, prefix: str) -> ConfigDict:
    present, unset = flatten(config), unset_paths(config)
    offered = {path: value for path, value in model.fields.items() if path.startswith(prefix)}
    specials = [
        *offered.pop("tokenizer.specials", ()),
        *typed_overrides({"tokenizer.specials": present["tokenizer.specials"]})["tokenizer.specials"],
    ]
    if present["tokenizer.kind"] == "ids":  # The data has been through the model's tokenizer already.
        offered = {path: value for path, value in offered.items() if not path.startswith("tokenizer.")}
        offered["tokenizer.vocab_size"] = model.fields["model.vocab_size"]
    elif "tokenizer.kind" in offered:
        own = {path: value for path, value in present.items() if path.startswith("tokenizer.") and path not in unset}
        own = {path: value for path, value in own.items() if not path.endswith((".specials", ".chat_template"))}
        defaults = {path: each.default for path, each in all_fields(Config)}
        if clash := [path for path, value in own.items() if value != offered.get(path, defaults[path])]:
            raise UserError(
                f"{model.spec} brings its own tokenizer, so {clash[0]}={own[clash[0]]} would give its embeddings other"
                " tokens. Leave the field out."
            )
    wanted = unset - {"model.pretrained", *model.not_chosen}
    taken = {path: value for path, value in offered.items() if path in wanted}
    return with_overrides(config, taken | {"tokenizer.specials": list(dict.fromkeys(specials))})
