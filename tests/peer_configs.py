"""For peer.py: what transformers makes of a config.json."""

import json

import transformers


def with_defaults(model_type):
    """The config.json of a type, with every key at its default."""
    return json.loads(transformers.AutoConfig.for_model(model_type).to_json_string(use_diff=False))
