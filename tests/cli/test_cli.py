import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, config_file

from jaxformer.cli import main
from jaxformer.cli.reference import as_markdown


def test_train_prints_one_json_document_even_if_the_users_code_prints(tiny, capsys):
    Path(config_file(tiny)).write_text("print('hello')\n" + Path("config.py").read_text())
    assert main(["train", "--config=config.py", "--config.train.steps", "2", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["status"], result["step"], len(result["params_sha256"])) == ("done", 2, 64)
    assert Path(result["workdir"]).parent == Path("runs")
    assert main(["train", "--config=config.py", "--config.optim.lr=1e4"]) == 1
    assert "Diverged" in capsys.readouterr().out


def test_a_sweep_ends_in_its_table_and_the_path_of_its_report(tiny, capsys):
    sweep = ["sweep", f"--config={config_file(tiny)}", "--grid=optim.lr=1e-2,1e4", "--seeds=2", "--workdir=my sweep é"]
    assert main([*sweep, "--dry_run"]) == 0
    assert "All 4 trials are valid" in capsys.readouterr().out
    assert not Path("my sweep é").exists()
    assert main(sweep) == 0
    table = capsys.readouterr().out
    assert table.splitlines()[-1] == "Report: my sweep é/report.html"
    assert "2 diverged" in table
    assert main(["report", "my sweep é", "--json"]) == 0
    assert f"{json.loads(capsys.readouterr().out)['arms'][0]['mean']:.4f} ±" in table


def test_data_prepare_and_list(tiny, capsys):
    assert main(["data", "prepare", "--config", config_file(tiny), "--json"]) == 0
    counts = json.loads(capsys.readouterr().out)
    assert counts["train"]["documents"] + counts["eval"]["documents"] == 120
    assert main(["list", "fields"]) == 0
    assert "optim.adamw.b1 = 0.9" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --config=lm_tiny --config.optim.learning_rte=1", "Did you mean optim.lr?"),
        ("train --config=lm_tiny --config.train.steps=many", "whole number"),
        ("train --config=lm_tiny --config.model.bias", "needs a value"),
        ("train --config=lm_tiny --config.data.train=absent.txt", "does not exist"),
        ("train --config=lm_tiny --config.mesh.fsdp=64", "devices"),
        ("train --config=lm_tiny --optim.lr=1", "--config.optim.lr=VALUE"),
        ("train --config=lm_tiny --workdr=x", "Did you mean --workdir?"),
        ("train --config=lm_tny", "Did you mean lm_tiny?"),
        ("train --config=lm_tiny --config.data.train=a --config.data.train=b", "given twice"),
        ("train", "--config"),
        ("sweep", "Give either"),
        ("sweep --config=lm_tiny --grid=optim.lr", "with its values"),
        ("sweep quickstart --seeds=0", "at least one"),
        ("sweep quickstart --seeds=few", "takes a count"),
        ("report absent", "neither a sweep nor a run"),
    ],
)
def test_a_mistake_is_exit_2_and_one_message_and_writes_nothing(arguments, message, capsys):
    assert main(arguments.split()) == 2
    out, error = capsys.readouterr()
    assert message in error
    assert (out, error.count("\n"), list(Path().iterdir())) == ("", 1, [])


def test_the_page_of_commands_is_current():
    assert (ROOT / "docs/commands.md").read_text() == as_markdown(), "run `make format`"


def test_list_does_not_load_jax():
    script = "import sys; from jaxformer.cli import main; main(['list']); sys.exit('jax' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "quickstart" in done.stdout
