"""Names that a release has changed. The old one is refused with the new one, and stored folders are migrated."""

RENAMED = {"hidden_dim": "mlp_dim", "recurrent": "transformer_xl"}  # Of fields and of options.


def renamed_path(path: str) -> str:
    return ".".join(RENAMED.get(name, name) for name in path.split("."))


def now_called(old: str, new: str) -> str:
    return f"{old} is now called {new}. Write that instead."
