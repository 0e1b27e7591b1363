"""trl's online trainers, on completions and rewards that are given."""

import datasets
import tokenizers
import torch
import transformers
import trl


def make_policies(vocab_size):
    """Three small Llamas near each other, whose words are w0, w1 and so on. w0 ends a text."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{id_}": id_ for id_ in range(vocab_size)}, "w1"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, eos_token="w0", pad_token="w0")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    ends = {"bos_token_id": None, "eos_token_id": 0}
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=vocab_size, num_key_value_heads=2, **sizes, **ends)
    )
    for name, spread in (("reference", 0.2), ("old", 0.03), ("new", 0.02)):
        for weight in model.parameters():
            weight.data += spread * torch.randn(weight.shape)
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


def loss_and_gradient(kind, sampler, prompts, completions, rewards, **settings):
    """`sampler` drew the completions, and "new" learns. The gradient is saved as the model "gradient"."""
    config = getattr(trl, f"{kind}Config")(
        "unused",
        per_device_train_batch_size=len(completions),
        num_generations=len(completions) // len(prompts),
        num_iterations=1 if sampler == "new" else 2,
        **{"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "report_to": "none"} | settings,
    )
    rows = [{"prompt": " ".join(f"w{id_}" for id_ in ids)} for ids in prompts for _ in range(config.num_generations)]

    def given(**_):
        return rewards

    trainer = getattr(trl, f"{kind}Trainer")("reference", given, config, datasets.Dataset.from_list(rows))
    trainer._generate_single_turn = lambda *_: completions if kind == "RLOO" else (completions, None, None)
    trainer.current_gradient_accumulation_steps, model = 1, trainer.model.train()
    model.load_state_dict(transformers.LlamaForCausalLM.from_pretrained(sampler).state_dict())
    inputs = trainer._generate_and_score_completions(rows)
    model.load_state_dict(transformers.LlamaForCausalLM.from_pretrained("new").state_dict())
    loss = trainer._compute_loss(model, inputs)
    loss.backward()
    for weight in model.parameters():
        weight.data = weight.grad
    model.save_pretrained("gradient")
    return loss.item()
