"""attention.json: the backends that a sweep's trials take, so that no comparison of arms is one of kernels too."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxformer import storage
from jaxformer.checkpoints.folder import RunFolder
from jaxformer.kernel_bench import first_use
from jaxformer.kernel_bench.first_use import Rankings
from jaxformer.kernels.dispatch import AttentionRequest

FILE = "attention.json"


def rankings(workdir: Path, requests: Mapping[str, AttentionRequest], device: Any) -> Rankings:
    """The first trial to make a kind of call on a kind of device decides for all."""
    path, device_kind = workdir / FILE, device.device_kind
    keys = {kind: _key(kind, request.backend) for kind, request in requests.items()}
    stored = (storage.read_json(path) or {}).get(device_kind, {})
    if any(key not in stored for key in keys.values()):
        known = stored or _of_trials(workdir, device_kind)
        found = first_use.rankings({kind: requests[kind] for kind, key in keys.items() if key not in known}, device)
        with storage.owning_when_free(workdir):
            everything = storage.read_json(path) or {}  # Another launcher may have been faster.
            stored = {keys[kind]: choice for kind, choice in found.items()} | known | everything.get(device_kind, {})
            storage.write_json(path, everything | {device_kind: stored})
    return {kind: stored[key] for kind, key in keys.items()}


def _key(kind: str, setting: str) -> str:
    """An arm that names its backend is left only the choice of block sizes, and decides nothing for `auto`."""
    return kind if setting == "auto" else f"{kind}, by {setting}"


def _of_trials(workdir: Path, device_kind: str) -> Rankings:
    """The backends of trials that ran before attention.json existed."""
    found: Rankings = {}
    for folder in (RunFolder(child) for child in storage.children(workdir) if child.is_dir()):
        manifest, config = folder.manifest(), folder.config()
        if manifest and config and manifest.devices["kind"] == device_kind:
            setting = config["model.attention_backend"]
            found |= {_key(kind, setting): [choice] for kind, choice in manifest.attention_choices.items()}
    return found
