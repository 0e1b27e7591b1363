"""Whisper with LoRA on spoken digits. Its window and its lengths suit clips of one word."""

from ml_collections import ConfigDict

from jaxformer import load_config

DIGITS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")


def get_config(steps: int = 80, seconds: int = 3) -> ConfigDict:
    fields = {
        "objective.name": "transcribe",
        "objective.transcribe.language": "en",
        "data.train": ["public:fsdd/recordings/*_[5-9].wav"],
        "data.eval": ["public:fsdd/recordings/*_[0-4].wav"],
        "data.name_pattern": r"^(?P<text>\d)_(?P<speaker>[a-z]+)",
        "data.seq_len": 8,
        "model.pretrained": "openai/whisper-tiny",
        "model.family": "speech",
        "model.speech.seconds": seconds,  # The clips are short. Whisper's own window has 30.
        "adapt.method": "lora",
        "optim.lr": 2e-3,
        "optim.weight_decay": 0.0,
        "optim.warmup_steps": steps // 10,
        "train.batch_size": 8,
        "train.steps": steps,
        "eval.task": "transcribe",
        "eval.transcribe.spellings": [f"{digit}={word}" for digit, word in enumerate(DIGITS)],
        "decode.language": "en",
        "decode.max_new_tokens": 8,
    }
    return load_config(fields)
