"""Runs the manual, on one device as a reader would.

A page's `sh` and `python` blocks run in order and as they are. One that starts with `# NAME.py` is saved as that file.
A `bash` block takes long or needs files of the reader's, so each runs alone, shrunk, on stand-ins.
"""

import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import manual
import pytest
import soundfile
from support import REAL_DATA, ROOT, prose
from tasks import write

from jaxformer.cli.parser import parse

LINKING_PAGES = [*manual.PAGES, ROOT / "CHANGELOG.md"]
# A block that holds one of these is not run. Its commands are still parsed.
CANNOT_RUN = {
    "gcloud ": "It needs a TPU pod and a bucket.",
    "#SBATCH": "It needs four nodes of GPUs.",
    "--slurm=gpus-per-node": "It needs a partition of GPUs. tests/sweeps/test_slurm.py runs a sweep on a real Slurm.",
    "--tasks lambada_openai": "The harness fetches that data set. evaluation/test_harness.py gives it local tasks.",
    "bench machine": "It needs a GPU. tests/checkup/test_machine.py runs it with --tiny.",
}
ONE_LAYER = "--config.model.num_layers=1"
FEW_QUESTIONS = "--config.eval.rag.docs=policies --config.eval.data=questions.jsonl --config.eval.test_data=more.jsonl"
# A command of a bash block that holds one of these gets the flags.
SHRINK = {
    "jaxformer train": "--config.train.steps=1 --config.optim.warmup_steps=0",
    "jaxformer generate": "--max_new_tokens=3",
    "jaxformer eval": "--limit=2",
    **dict.fromkeys(("generate HuggingFaceTB/", " google/flan", " openai-community/"), ONE_LAYER),
    "--config=sft --config.data": ONE_LAYER,
    "--config=sft --config.model": "--config.model.pretrained=one-layer",
    "--config=grpo ": f"--config.eval.limit=2 --config.decode.max_new_tokens=3 {ONE_LAYER}",
    "--task=translate": "--max_new_tokens=3",
    "--task=transcribe": "--max_new_tokens=3",
    "--config=sst2": f"--config.data.train=train.tsv --config.data.eval=dev.tsv {ONE_LAYER}",
    "=mine.jsonl": "--config.data.seq_len=32",
    "--config=captioner": f"--config.train.batch_size=1 {ONE_LAYER}",
    "--config=whisper_lora": "--config.data.eval=public:fsdd/recordings/*_theo_0.wav",
    "--config=llama_1b": f"{ONE_LAYER} --config.data.seq_len=128",
    "size=accelerator": f"{ONE_LAYER} --config.tokenizer.kind=byte --config.data.seq_len=128",
    "sweep --config=modern": f"--config.train.steps=20 --config.optim.warmup_steps=0 --seeds=1 --widen=0 {ONE_LAYER}",
    "sweep positions": "--dry_run",
    "sweep retrieval": FEW_QUESTIONS,
    "rag calibrate": "--wrong_share=0.5",
    "sweep --config=rag": FEW_QUESTIONS,
}
# What a bash block takes from the sh blocks before it, or needs in order to shrink.
MADE_BY = {
    "runs/one": "jaxformer sweep --config=lm_tiny:steps=30 --workdir=runs/one --seeds=1",
    "rag calibrate": "jaxformer rag index policies --index=policy-index",
    "--adapter": f"jaxformer export HuggingFaceTB/SmolLM2-135M one-layer {ONE_LAYER}",
}


def shell_lines(language):
    return [line for page in manual.PAGES for _, text in manual.blocks(page, language) for line in manual.lines(text)]


def case(name, blocks):
    return pytest.param(blocks, id=name, marks=[pytest.mark.gpu_compiler] if "--topology" in str(blocks) else [])


def pages():
    return [case(page.name, blocks) for page in manual.PAGES if (blocks := manual.blocks(page, "sh", "python"))]


def bash_blocks():
    return [
        case(f"{page.name}-{index}", text)
        for page in manual.PAGES
        for index, (_, text) in enumerate(manual.blocks(page, "bash"))
        if not any(part in text for part in CANNOT_RUN)
    ]


def run(blocks):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "1"}
    subprocess.run([sys.executable, manual.__file__], input=json.dumps(blocks), text=True, env=environment, check=True)


def write_readers_files():
    """A small stand-in for each file that a bash block names."""
    for name, source in {
        "lambada_test.jsonl": "lambada/lambada_test.jsonl",
        "test.en": "multi30k/val.en",
        "test.de": "multi30k/val.de",
        "train.tsv": "sst2/train.tsv",
        "dev.tsv": "sst2/dev.tsv",
    }.items():
        with open(REAL_DATA / source) as file:
            Path(name).write_text("".join(itertools.islice(file, 40)))
    Path("LibriSpeech").symlink_to(REAL_DATA / "librispeech")
    Path("corpus").symlink_to(REAL_DATA / "tinyshakespeare")
    shutil.copyfile(min(REAL_DATA.glob("coco-captions/val2017/*.jpg")), "photo.jpg")
    photos = sorted(REAL_DATA.glob("coco-captions/train2017/*.jpg"))
    write(
        "captions.jsonl",
        [{"image": str(photo), "caption": text} for photo, text in zip(photos, prose(len(photos)), strict=True)],
    )
    soundfile.write("interview.mp3", *soundfile.read(min(REAL_DATA.glob("librispeech/**/*.flac"))))
    turns = [[{"role": "user", "content": line}, {"role": "assistant", "content": "Yes."}] for line in prose(20)]
    write("mine.jsonl", [{"messages": messages} for messages in turns])
    Path("sums.csv").write_text("question,answer\n" + "".join(f"What is {n} + 1?,{n + 1}\n" for n in range(40)))
    Path("policies").mkdir()
    Path("policies/on-call.md").write_text("# On-call\nThe on-call stipend is $2000 a quarter.")
    Path("policies/leave.md").write_text("# Leave\nStaff get 25 days of annual leave.")
    for name, question, answer, document in [
        ("questions.jsonl", "How much is the on-call stipend?", "$2000", "on-call.md"),
        ("more.jsonl", "How many days of leave do I get?", "25 days", "leave.md"),
    ]:
        unanswerable = {"question": f"Who wrote {document}?", "answers": []}
        write(name, [{"question": question, "answers": [answer], "documents": [document]}, unanswerable])


@pytest.mark.slow
@pytest.mark.parametrize("blocks", pages())
def test_commands_and_code_run(blocks, optimised):
    Path("notes.txt").write_text("\n".join(prose(2000)))
    Path("reviews.csv").write_text(
        "Review,Stars\n" + "".join(f"{line},{(1, 5)[len(line) % 2]}\n" for line in prose(500))
    )
    Path("examples").symlink_to(ROOT / "examples")
    run(blocks)


@pytest.mark.slow
@pytest.mark.parametrize("text", bash_blocks())
def test_long_commands_run_when_shrunk(text):
    write_readers_files()
    before = [line for name, line in MADE_BY.items() if name in text]
    shrunk = [
        " ".join([line, *(flags for part, flags in SHRINK.items() if part in line)]) for line in manual.lines(text)
    ]
    run([("sh", line) for line in before + shrunk])


def test_every_command_parses():
    commands = [
        re.search(r"^(?:srun |\w+=\w+ )?jaxformer (.*)", line) for line in shell_lines("sh") + shell_lines("bash")
    ]
    arguments = [shlex.split(command[1]) for command in commands if command and "$FLAGS" not in command[1]]
    assert len(arguments) > 50
    for words in arguments:
        parse(words)


def test_each_exception_names_a_command_of_the_manual():
    texts = "".join(text for page in manual.PAGES for _, text in manual.blocks(page, "bash"))
    assert [part for part in (*CANNOT_RUN, *SHRINK, *MADE_BY) if part not in texts] == []


@pytest.mark.parametrize("page", LINKING_PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([\w./-]+)(?:#[\w-]+)?\)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def without_blocks(text):
    return re.sub(r"```.*?```", "", text, flags=re.DOTALL)


def anchors(text):
    """GitHub's slugs: lower case, no punctuation, a hyphen for each space, and repeats numbered."""
    found = []
    for heading in re.findall(r"^#{1,6} +(.*?) *$", without_blocks(text), re.MULTILINE):
        shown = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", heading)
        slug = re.sub(r"[^\w -]", "", shown.lower()).replace(" ", "-")
        names = itertools.chain([slug], (f"{slug}-{repeat}" for repeat in itertools.count(1)))
        found.append(next(name for name in names if name not in found))
    return found


def broken_anchors(page):
    links = re.findall(r"\]\(([\w./-]+\.md)?#([^)]*)\)", without_blocks(page.read_text()))
    known = {file: anchors((page.parent / (file or page.name)).read_text()) for file in dict(links)}
    return [f"{file}#{anchor}" for file, anchor in links if anchor not in known[file]]


@pytest.mark.parametrize("page", LINKING_PAGES, ids=lambda page: page.name)
def test_anchors_name_headings(page):
    assert broken_anchors(page) == []


def test_a_broken_anchor_is_found():
    Path("a-b.md").write_text("# What's `top_k` - [or p](x.md)?\n## Limits\n## Limits\n```sh\n# code\n```\n")
    good, bad = ["whats-top_k---or-p", "limits", "limits-1"], ["limits-2", "Limits", "code"]
    links = [*(f"a-b.md#{anchor}" for anchor in good + bad), "#here", "#limits"]
    Path("page.md").write_text("# Here\n" + " ".join(f"[text]({link})" for link in links))
    assert broken_anchors(Path("page.md")) == [*(f"a-b.md#{anchor}" for anchor in bad), "#limits"]
