"""Where each speed benchmark's time goes on a CPU, by the profiler's trace of its warm work."""

import argparse
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import adaptation
import grounding
import jax
import jax_worker
import numpy as np
from evaluations import CASES, DATA, GPT2
from inference_speed import NEW_TOKENS, endless, evaluated, prompts_for
from senses_speed import VIT, WHISPER, classified, transcribed
from shapes import SHAPES

import jaxformer
from jaxformer import Trainer
from jaxformer.parallel import runtime
from jaxformer.rag.retrieval import Retriever
from jaxformer.rag.settings import Models, configured

Work = Callable[[], Any]
KINDS = ("YNNPACK", "Other arithmetic", "Moving data")


def steps(setup: Trainer, count: int) -> Work:
    states, features = [setup.init()], setup.placed_batch(0)

    def work() -> None:
        for _ in range(count):
            states[0], values = setup.compiled.step(states[0], features, setup.hyperparams, np.float32(1e-4))
        values.block_until_ready()

    return work


def training(config: str, fields: dict[str, Any], count: int) -> Work:
    return steps(Trainer(config, overrides=fields), count)


def generating(batch: int) -> Work:
    model = endless(GPT2)
    return partial(jaxformer.generate, model, prompts_for(model, batch), max_new_tokens=NEW_TOKENS)


def from_files(function: Callable[..., Any], model: str, pattern: str) -> Work:
    return partial(function, jaxformer.load(model), sorted(map(str, DATA.glob(pattern)))[:10])


def searching() -> Work:
    models = Models(configured())
    retriever = Retriever(grounding.made_up(models), models)
    return lambda: [retriever.search(f"Does {n} mg of aspirin help?", ["all"], "2030-01-01", 10) for n in range(20)]


def cases(scratch: Path) -> dict[str, Callable[[], Work]]:
    return {
        "S": lambda: training("nanogpt_cpu", jax_worker.overrides(SHAPES["S"], scratch), 20),
        "M": lambda: training("nanogpt_cpu", jax_worker.overrides(SHAPES["M"], scratch), 3),
        "record": lambda: training("shakespeare_record", {"data.dir": str(DATA)}, 50),
        "sweep": lambda: training("lm_tiny", {}, 50),
        "LoRA": lambda: steps(adaptation.setup_of({}), 1),
        "generating": partial(generating, 1),
        "generating_16": partial(generating, 16),
        "scoring": lambda: partial(evaluated, jaxformer.load(CASES["SST-2"].model), CASES["SST-2"], None),
        "ViT": partial(from_files, classified, VIT, "coco-captions/val2017/*.jpg"),
        "Whisper": partial(from_files, transcribed, WHISPER, "librispeech/**/*.flac"),
        "search": searching,
    }


def operations(folder: Path) -> list[tuple[float, float, str]]:
    """The start, end and name of each of XLA's operations in a trace, in seconds."""
    trace = jax.profiler.ProfileData.from_file(str(next(folder.rglob("*.xplane.pb"))))
    events = (event for plane in trace.planes for line in plane.lines for event in line.events)
    return [(e.start_ns / 1e9, e.end_ns / 1e9, e.name) for e in events if "hlo_op" in dict(e.stats)]


def kind(name: str) -> str:
    """YNNPACK runs XLA's matmuls on a CPU, with what it fuses into them. XLA's own loops run the rest."""
    name = re.sub(r"[.\d]+$", "", name)
    if name in ("ynn_fusion", "dot", "dot_general", "convolution", "conv_general_dilated"):
        return KINDS[0]
    return KINDS[2] if re.search("copy|transpose|slice|gather|scatter|concatenate", name) else KINDS[1]


def seconds_by_kind(spans: list[tuple[float, float, str]]) -> Counter[str]:
    """Operations that run at once share that time equally. Loops and calls only wrap other operations."""
    inner = [(start, end, kind(name)) for start, end, name in spans if not re.match("while|call|cond", name)]
    edges = sorted(edge for start, end, name in inner for edge in ((start, 1, name), (end, -1, name)))
    seconds: Counter[str] = Counter()
    running: Counter[str] = Counter()
    for (moment, change, name), (following, _, _) in pairwise(edges):
        running[name] += change
        for each, count in (+running).items():
            seconds[each] += (following - moment) * count / running.total()
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        known = cases(Path(scratch))
        parser = argparse.ArgumentParser(description=__doc__)
        parser.add_argument("names", nargs="*", default=list(known), help=", ".join(known))
        runtime.keep_freed_memory()
        print(f"| Work | Seconds | {' | '.join(KINDS)} | Outside XLA's operations |\n{'|---' * 6}|")
        for name in parser.parse_args().names:
            work, folder = known[name](), Path(scratch, "traces", name)
            work()
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0
            with jax.profiler.trace(folder, profiler_options=options):
                started = time.perf_counter()
                work()
                whole = time.perf_counter() - started
            seconds = seconds_by_kind(operations(folder))
            shares = [*(seconds[each] / whole for each in KINDS), 1 - seconds.total() / whole]
            print(f"| {name} | {whole:.1f} | {' | '.join(f'{share:.0%}' for share in shares)} |", flush=True)


if __name__ == "__main__":
    main()
