import gc
import os
import tempfile
from pathlib import Path

COMPILED = Path(__file__).resolve().parent.parent / ".jax_cache"
MAX_COMPILED_BYTES = 2**31

# Tracing makes millions of short-lived objects, and by default the collector walks every live one again and again.
gc.set_threshold(100_000, 10, 10)

# Before JAX starts. Eight simulated devices serve the sharding tests; every other test asks for one.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # The datasets library would report each load to a server.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxformer-tests-")
    os.environ["JAXFORMER_CACHE"] = _cache.name
    os.environ["JAXFORMER_TRUSTED"] = f"{_cache.name}/trusted"
    # Shared by workers, the processes that tests start, and later runs. A program's key hashes the program, the
    # compiler's version and its options, so an edit cannot meet a stale one.
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(COMPILED))
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import hypothesis
import jax
import pytest
from peer_client import Peer
from support import REAL_DATA, prose, tiny_fields

from jaxformer.checkpoints import trust
from jaxformer.core import registry, user_code

pytest_plugins = ["pytester", "rotation"]

os.environ["JAXFORMER_DATA"] = str(REAL_DATA)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


def optimise(wanted):
    """Tiny models spend their time compiling, which takes half as long unoptimised. Child processes on a CPU follow."""
    jax.config.update("jax_disable_most_optimizations", not wanted)
    if os.environ["JAX_PLATFORMS"] == "cpu":
        os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = str(not wanted)


def pytest_sessionstart():
    optimise(False)
    # JAX's own limit would list the folder at every write.
    if "PYTEST_XDIST_WORKER" not in os.environ:
        programs = list(COMPILED.glob("*-cache"))
        if sum(file.stat().st_size for file in programs) > MAX_COMPILED_BYTES:
            for file in programs:
                file.unlink(missing_ok=True)


@pytest.fixture
def optimised():
    """For a test that spends its time running programs, not compiling them."""
    optimise(True)
    yield
    optimise(False)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "corpus.txt"
    path.write_text("\n".join(prose(120)))
    return path


@pytest.fixture
def tiny(corpus):
    """The fields of a run that takes a moment, by dotted path."""
    return tiny_fields(corpus)


@pytest.fixture(scope="session")
def peer():
    """PyTorch and transformers, which `make test-all` installs apart from everything else."""
    with Peer() as process:
        yield process


def builtin_named(kind, name):
    classes = [registry._base_class(kind)]
    for cls in classes:
        classes += cls.__subclasses__()
    return next((cls for cls in classes if registry.is_builtin(cls) and vars(cls).get("option_name") == name), None)


@pytest.fixture
def forget_imports():
    """A function that unregisters the user's options and forgets what has run, as a new process would find them."""

    def forget():
        user_code._last_imports.clear()
        user_code._executed.clear()
        trust.consent.hashes.clear()
        for kind, options in registry._options.items():
            for name in [name for name, option in options.items() if not registry.is_builtin(option)]:
                del options[name]
                if replaced := builtin_named(kind, name):
                    options[name] = replaced

    return forget


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch, forget_imports):
    """Each test has its own working folder, and the options that it registers end with it."""
    monkeypatch.chdir(tmp_path)
    yield
    forget_imports()
