"""Orbax 0.12 stores arrays with no checksum, so a flipped bit is restored as a weight. Zstandard can carry one."""

from typing import Any

SAVED_AT_ONCE = 96 * 10**9  # Bytes, as in Orbax's own handlers.


def handler() -> Any:
    """A checkpoint handler that writes chunks which TensorStore checks as it reads them, so no reader needs to know."""
    import orbax.checkpoint as ocp
    from orbax.checkpoint._src.serialization.types import ZstdCompression

    class Checked(ZstdCompression):
        def zarr3_codec(self) -> dict[str, Any]:
            return {"name": "zstd", "configuration": {"level": self.level, "checksum": True}}

    writer = ocp.BasePyTreeCheckpointHandler(
        save_concurrent_bytes=SAVED_AT_ONCE, use_zarr3=True, compression_spec=Checked(level=1)
    )
    return ocp.PyTreeCheckpointHandler(use_zarr3=True, handler_impl=writer)
