"""The peer of reinforcement.py: trl's GRPOTrainer, an iteration at a time."""

import functools
from typing import Any

import datasets
import peft
import torch
import trl
from torch_peer import MODE, compiled_blocks, compiled_decoding, serve


def distinct_characters(completions: list[str], **_: object) -> list[float]:
    return [float(len(set(text))) for text in completions]


@functools.lru_cache(1)
def started(model: str, prompts: tuple[str, ...], group_size: int, new_tokens: int, lora: bool) -> tuple[Any, ...]:
    """Without trl's usual recomputation of activations, which would slow it. The batch is not split."""
    rows = [{"prompt": prompt} for prompt in prompts for _ in range(group_size)]
    config = trl.GRPOConfig(
        "unused",
        per_device_train_batch_size=len(rows),
        num_generations=group_size,
        max_completion_length=new_tokens,
        gradient_checkpointing=False,
        cache_implementation="static" if MODE == "compiled" else None,
        model_init_kwargs={"dtype": torch.float32},
        **{"use_cpu": True, "bf16": False, "report_to": "none", "loss_type": "grpo", "beta": 0.0},
    )
    adapter = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear") if lora else None
    trainer = trl.GRPOTrainer(model, distinct_characters, config, datasets.Dataset.from_list(rows), peft_config=adapter)
    trainer.current_gradient_accumulation_steps = 1
    compiled_decoding(compiled_blocks(trainer.model.get_base_model() if lora else trainer.model))
    trained = [weight for weight in trainer.model.parameters() if weight.requires_grad]
    return trainer, rows, trained, torch.optim.AdamW(trained, 1e-6, fused=True)


def iterate(model: str, prompts: list[str], *sizes: Any) -> dict[str, float]:
    """Sampling, scoring and the update, as Trainer's loop does them."""
    trainer, rows, trained, optimizer = started(model, tuple(prompts), *sizes)
    trainer.training_step(trainer.model, rows, None)
    torch.nn.utils.clip_grad_norm_(trained, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    return {"length": trainer._metrics["train"]["completions/mean_length"][-1]}


if __name__ == "__main__":
    serve(iterate)
