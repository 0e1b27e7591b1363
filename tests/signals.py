"""Made-up images and clips, and the fields of a tiny run of each family that takes them."""

import json
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image
from support import tiny_fields

COLOURS = {"red": (220, 30, 30), "green": (30, 220, 30), "deep_blue": (30, 30, 220)}
PITCHES = {"low": 300, "high": 2000}


def picture(seed=0, shape=(12, 16), colour=(128, 128, 128)):
    noise = np.random.default_rng(seed).integers(-30, 30, (*shape, 3))
    return Image.fromarray((noise + colour).astype(np.uint8))


def class_folders(root="pictures", each=8, seed=0):
    for place, (name, colour) in enumerate(COLOURS.items()):
        Path(root, name).mkdir(parents=True, exist_ok=True)
        for index in range(each):
            picture([seed, place, index], colour=colour).save(Path(root, name, f"{index}.png"))
    return str(root)


def tone(hertz=440, seconds=0.5, rate=16000):
    return 0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)


def manifest(root="clips", each=8):
    Path(root).mkdir(exist_ok=True)
    records = [{"audio": f"{word}{index}.wav", "text": word} for word in PITCHES for index in range(each)]
    for index, record in enumerate(records):
        soundfile.write(Path(root, record["audio"]), tone(PITCHES[record["text"]] + index), 16000)
    Path(root, "list.jsonl").write_text("\n".join(map(json.dumps, records)))
    return f"{root}/list.jsonl"


def sensing_fields(family):
    objective = {"vit": "classify_image", "dual_encoder": "align", "vision_language": "caption", "speech": "transcribe"}
    fields = tiny_fields(manifest() if family == "speech" else class_folders())
    fields |= {"model.family": family, "objective.name": objective[family], "model.position": "learned"}
    fields |= {"data.holdout": 0.25, "data.class_caption": "{}", "data.seq_len": 12, "model.init": "fan_in"}
    own = {"seconds": 1, "mel_bins": 8} if family == "speech" else {"image_size": 8}
    if family in ("dual_encoder", "vision_language"):
        own |= {"encoder.num_layers": 1, "encoder.width": 8, "encoder.num_heads": 2}
    return fields | {f"model.{family}.{name}": value for name, value in own.items()}
