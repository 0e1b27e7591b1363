import os
import tempfile
from collections import Counter

# Before JAX starts. Eight simulated devices serve the sharding tests; every other test asks for one.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "8"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"  # The datasets library would report each load to a server.
# Shared by the workers and the processes that tests start, so that each program is compiled once.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxformer-tests-")
    os.environ["JAXFORMER_CACHE"] = _cache.name
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_cache.name}/compiled")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"

import hypothesis
import jax
import pytest
from peer_client import Peer
from support import REAL_DATA, prose, tiny_fields

from jaxformer.core import registry, user_code

os.environ["JAXFORMER_DATA"] = str(REAL_DATA)
# Tiny models spend their time compiling, and this cuts that to a third. Processes that tests start optimise as usual.
jax.config.update("jax_disable_most_optimizations", True)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    seen = Counter()
    for item in items:
        if (
            (mark := item.get_closest_marker("sampled"))
            and item.get_closest_marker("slow")
            and not item.get_closest_marker("results")
        ):
            if seen[item.function] % mark.args[0]:
                item.add_marker("results")
            seen[item.function] += 1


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


@pytest.fixture(autouse=True)
def _isolated(tmp_path, monkeypatch):
    """Each test has its own working folder, and the options that it registers end with it."""
    monkeypatch.chdir(tmp_path)
    yield
    user_code._last_imports.clear()
    for options in registry._options.values():
        for name in [name for name, option in options.items() if not registry.is_builtin(option)]:
            del options[name]
