"""What the shipped configs for images and speech learn, each beside what it has to beat."""

import argparse
import json
import random
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from evaluations import DATA

import jaxformer

QUIET = {"log.progress": False, "data.dir": str(DATA)}


def trained(config: str, folder: Path, **fields: Any) -> tuple[dict[str, float], str]:
    started = time.perf_counter()
    result = jaxformer.train(config, folder, overrides=QUIET | fields)
    if result["status"] != "done":
        sys.exit(f"{config} is {result['status']}.")
    return result["metrics"], f"{time.perf_counter() - started:.0f}"


def classifier(config: str, folder: Path, **fields: Any) -> tuple[str, ...]:
    metrics, seconds = trained(config, folder, **fields)
    return "Accuracy", "0.100 by chance", f"{metrics['eval/accuracy']:.3f}", seconds


def zero_shot(config: str, folder: Path, **fields: Any) -> tuple[str, ...]:
    seconds = trained(config, folder, **fields)[1]
    result = json.loads((folder / "evaluations/eval/evaluation.json").read_text())
    return "Zero-shot accuracy", "0.100 by chance", f"{result['metrics']['accuracy']:.3f}", seconds


def whisper(config: str, folder: Path) -> tuple[str, ...]:
    own = jaxformer.load_config(config)
    same = {"data.name_pattern": own.data.name_pattern, "eval.transcribe.spellings": own.eval.transcribe.spellings}
    same |= {"decode.language": "en", "decode.max_new_tokens": own.decode.max_new_tokens, "data.dir": str(DATA)}
    before = jaxformer.evaluate(
        own.model.pretrained, "transcribe", own.data.eval, workdir=folder / "before", overrides=same
    )
    after, seconds = trained(config, folder / "after")
    return "Word error rate", f"{before['metrics']['wer']:.3f} untuned, at 30 s", f"{after['eval/wer']:.3f}", seconds


def captioner(config: str, folder: Path) -> tuple[str, ...]:
    files = sorted((DATA / "cifar10/test").glob("*/*.jpg"))
    others = random.Random(0).sample(files, len(files))
    lines = (
        {"image": str(other), "caption": f"a photo of a {own.parent.name}."}
        for own, other in zip(files, others, strict=True)
    )
    (folder.parent / "shuffled.jsonl").write_text("\n".join(map(json.dumps, lines)))
    metrics, seconds = trained(config, folder, **{"data.test": [str(folder.parent / "shuffled.jsonl")]})
    return "Held-out loss", f"{metrics['test/loss']:.3f} with images shuffled", f"{metrics['eval/loss']:.3f}", seconds


RUNS: dict[str, Any] = {
    "vit_tiny": classifier,
    "vit_probe": classifier,
    "whisper_lora": whisper,
    "dual_encoder": zero_shot,
    "dual_encoder:objective.align.loss=sigmoid": zero_shot,
    "captioner": captioner,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", default=list(RUNS))
    print("| Config | Metric | Against | Result | Seconds |\n|---|---|---|---|---|")
    for config in parser.parse_args().configs:
        with tempfile.TemporaryDirectory() as scratch:
            print(f"| `{config}` | {' | '.join(RUNS[config](config, Path(scratch, 'run')))} |", flush=True)


if __name__ == "__main__":
    main()
