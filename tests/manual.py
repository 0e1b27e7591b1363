"""Reads the manual's blocks. Run as a program, it carries out those that it is given as JSON on stdin."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *languages):
    found = re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.DOTALL)
    return [(language, text) for language, text in found if language in languages]


def lines(text):
    """The commands of a shell block, each on one line, without comments."""
    split = (shlex.split(line, comments=True) for line in text.replace("\\\n", "").splitlines())
    return [shlex.join(words) for words in split if words]


def with_trial(word):
    """The manual writes SWEEP and TRIAL for folders whose names have a hash in them. This gives the newest."""
    if "TRIAL" not in word:
        return word
    flag, sweep, rest = re.fullmatch(r"(--\w+=)?(.*)/TRIAL(.*)", word).groups("")
    trials = Path().glob(f"{sweep.replace('SWEEP', 'runs/*')}/*/result.json")
    return f"{flag}{max(trials, key=lambda file: file.stat().st_mtime).parent}{rest}"


def run_command(line):
    from jaxformer.cli import main

    print("$", line, flush=True)
    words = [with_trial(word) for word in shlex.split(line)]
    match words:
        case ["jaxformer", *arguments]:  # In this process, so that JAX is imported once.
            assert main(arguments) == 0, line
        case [variable, "jaxformer", *arguments] if "=" in variable:
            subprocess.run(["env", variable, sys.executable, ROOT / "run.py", *arguments], check=True)
        case ["python", *arguments]:
            subprocess.run([sys.executable, *arguments], check=True)
        case ["pytest", *arguments]:
            subprocess.run([sys.executable, "-m", "pytest", "--collect-only", *arguments], cwd=ROOT, check=True)
        case ["make", *arguments]:
            subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True)
        case ["pip", "install", package]:
            extras = (ROOT / "setup.cfg").read_text().partition("[options.extras_require]")[2]
            assert set(re.fullmatch(r"\.\[(.*)\]", package)[1].split(",")) <= set(re.findall(r"\n(\w+) =", extras))
        case _:
            raise AssertionError(f"tests/manual.py does not know how to run: {line}")


def run_block(language, text):
    if named := re.match(r"# (\w+\.py)\n", text):
        Path(named[1]).write_text(text)
    elif language == "python":
        exec(text, {})
    else:
        for line in lines(text):
            run_command(line)


if __name__ == "__main__":
    sys.path[0] = str(Path.cwd())  # As in a user's own session, which can import the files that the manual saves.
    for block in json.load(sys.stdin):
        run_block(*block)
