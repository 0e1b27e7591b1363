"""The package as a user installs it."""

import configparser
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.utils import canonicalize_name
from packaging.version import Version
from support import ROOT


def run(*command, **options):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("JAX_NUM_CPU_DEVICES", "PYTHONPATH")
    }
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, timeout=1200, env=environment, **options
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def source_copy():
    """Without the build folders of earlier installs, whose stale files would end up in the wheel."""
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    for name in ("jaxformer", "configs", "experiments"):
        shutil.copytree(ROOT / name, f"source/{name}", ignore=ignored)
    for name in ("setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    return Path("source").resolve()


def test_setup_cfg_lists_every_package():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    found = {".".join(path.parent.relative_to(ROOT).parts) for path in ROOT.glob("jaxformer/**/__init__.py")}
    assert {name for name in setup["options"]["packages"].split() if "shipped" not in name} == found


def test_each_lower_bound_is_the_version_that_the_oldest_environment_has():
    pins = dict(line.split("==") for line in (ROOT / "constraints-oldest.txt").read_text().splitlines())
    bounds = re.findall(r"([\w.-]+)(?:\[.*\])? >=([\d.]+)", (ROOT / "setup.cfg").read_text())
    untested = [name for name, bound in bounds if Version(pins.get(canonicalize_name(name), "0")) != Version(bound)]
    assert bounds
    assert not untested, "Run `make pins`, and then `make test-versions`."


def test_pip_installs_no_newer_jax_than_the_tests_run_on():
    pins = re.findall(r"(?m)^jax==([\d.]+)", (ROOT / "constraints.txt").read_text())
    assert re.findall(r" jax >=[\d.]+, <=([\d.]+)", (ROOT / "setup.cfg").read_text()) == [max(pins, key=Version)]


@pytest.mark.parametrize(
    "origin", [pytest.param("wheel", marks=pytest.mark.slow), pytest.param("git", marks=pytest.mark.results)]
)
def test_the_quickstart_runs_from_a_clean_install_in_another_folder(origin, optimised):
    source = source_copy()
    if origin == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", source)
        package, shorter = next(Path("dist").glob("*.whl")), []
    else:
        for step in ("init", "add .", "-c user.name=test -c user.email=test@localhost commit -m test"):
            run("git", *step.split(), cwd=source)
        package, shorter = f"git+{source.as_uri()}", ["--config.train.steps=30"]
    run(sys.executable, "-m", "venv", "clean")
    run("clean/bin/pip", "install", "--no-compile", package)  # With no constraints, since a user has none.
    shutil.rmtree(source)
    Path("elsewhere").mkdir()
    result = json.loads(run("../clean/bin/jaxformer", "sweep", "quickstart", "--json", *shorter, cwd="elsewhere"))
    assert [arm["n"] for arm in result["arms"]] == [3, 3, 3]
    assert Path("elsewhere", result["report"]).is_file()
    assert shorter or result["arms"][1]["verdict"] == "better"
    shutil.rmtree("clean")
