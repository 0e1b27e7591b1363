import csv
import html
import re
import shlex
from pathlib import Path

import pytest
from made_up import sweep_folder
from support import config_file, logged

import jaxformer
from jaxformer import Experiment, grid, named, product
from jaxformer.cli import main

NAME = '=cmd|<script>document.title="x"</script> $a_b$ 5% & \\input{x} [y](z)'


@pytest.fixture
def folder(tiny):
    arms = product(
        named({NAME: {"optim.weight_decay": 0.1}, "_b": {"optim.weight_decay": 0}}), grid({"optim.lr": [1, 2, 4]})
    )
    experiment = Experiment(tiny, arms, tuned="optim.lr", question=NAME)
    return sweep_folder(
        experiment, "sweep", lambda config: abs(config.optim.lr - 2) + 2 + 5 * config.optim.weight_decay
    )


def test_names_stay_text_in_every_form(folder):
    written = {
        ending: jaxformer.report(folder, output=f"out.{ending}") for ending in ("html", "csv", "md", "tex", "pdf")
    }
    summary, page = written["html"], Path("out.html").read_text()
    assert summary["answer"].startswith(f"_b is better than the baseline ({NAME}): its eval/loss is lower by 0.")
    assert "<script" not in page
    assert html.unescape(re.search('class="answer">(.*)</p>', page)[1]) == summary["answer"]
    assert {address.partition(":")[0] for address in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data"}

    with open("out.csv", newline="") as file:
        first, second = csv.DictReader(file)
    assert (first["arm"], float(second["delta_low"])) == (f"'{NAME}", summary["arms"][1]["delta_ci95"][0])
    assert r"| =cmd\|\<script\>" in Path("out.md").read_text()
    latex = Path("out.tex").read_text()
    assert r"\$a\_b\$ 5\% \& \textbackslash{}input\{x\} {[}y{]}(z) & 3 & " in latex
    assert re.search(r"\\_b & 3 & .* & \$-\$0\.\d+ \$\\pm\$ .* & better \\\\", latex)
    assert len(re.findall(rb"/Type /Page\b", Path("out.pdf").read_bytes())) == 3


def test_the_reports_command_rebuilds_the_sweep(tiny, capsys):
    flags = [f"--config={config_file(tiny)}", "--zip=optim.lr=0.01,0.02", "--zip=optim.weight_decay=0,1", "--seeds=5,"]
    asked = jaxformer.cli.parse(["sweep", *flags, "--config.card.limits=it's $HOME", "--workdir=a b"])
    first = jaxformer.cli.sweeps.COMMANDS["sweep"].run(asked)
    assert [trial["overrides"]["optim.weight_decay"] for trial in first["trials"]] == [0, 1]
    assert main([*shlex.split(first["command"])[1:], "--dry_run"]) == 0
    assert capsys.readouterr().out.count("finished") == 2


@pytest.mark.slow
@pytest.mark.oldest
def test_a_dataframe_gives_the_reports_means(folder):
    trials, arms = jaxformer.dataframe(folder), jaxformer.dataframe(folder, rows="arms")
    means = trials.groupby("name")["eval/loss"].mean()
    assert dict(means) == pytest.approx(dict(zip(arms["arm"], arms["mean"], strict=True)))
    assert sorted(jaxformer.dataframe(folder, rows="tuning")["optim.lr"]) == [1, 1, 2, 2, 4, 4]


@pytest.mark.slow
@pytest.mark.oldest
def test_weights_and_biases_gets_the_log_offline(tiny, monkeypatch, tmp_path):
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "CACHE_DIR": tmp_path, "CONFIG_DIR": tmp_path}
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", str(value))
    import wandb

    try:
        jaxformer.train(tiny | {"log.wandb": "project"}, "run")
    finally:
        wandb.teardown()
    (stored,) = Path("run/wandb").glob("offline-run-*/*.wandb")
    assert all(repr(loss).encode() in stored.read_bytes() for loss in logged("run", "train/loss").values())
