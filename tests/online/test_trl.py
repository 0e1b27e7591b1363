"""Each variant's loss and gradient beside trl's, on the same completions and rewards."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from rolling import NEW_TOKENS, gradient_of, online_fields, with_completions

import jaxformer
from jaxformer.models.weights import by_path
from jaxformer.objectives.completions import completion_log_probs
from jaxformer.objectives.model import Model

VOCAB, TEMPERATURE = 19, 0.8
GRPO = {"loss_type": "grpo"}
CASES = {
    "grpo": ({}, "GRPO", GRPO),
    "dapo": (
        {"variant": "dapo", "mask_truncated": True},
        "GRPO",
        {"loss_type": "dapo", "epsilon_high": 0.28, "mask_truncated_completions": True},
    ),
    "dr_grpo": ({"variant": "dr_grpo"}, "GRPO", {"loss_type": "dr_grpo", "scale_rewards": "none"}),
    "rloo": ({"variant": "rloo"}, "RLOO", {}),
    "gspo": ({"ratio": "geometric_mean"}, "GRPO", GRPO | {"importance_sampling_level": "sequence"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("kl_weight", [0.0, 0.3])
@pytest.mark.parametrize("case", CASES)
@pytest.mark.sampled(3)
def test_the_loss_and_the_gradient_are_trls(peer, case, kl_weight):
    ours, kind, theirs = CASES[case]
    peer("peer_trl.make_policies", VOCAB)
    rng = np.random.default_rng(0)
    prompts = [" ".join(f"w{id_}" for id_ in rng.integers(2, VOCAB, rng.integers(2, 8))) for _ in range(30)]
    Path("words.jsonl").write_text("\n".join(json.dumps({"prompt": text, "answer": "w2"}) for text in prompts))
    fields = {path: x for path, x in online_fields().items() if not path.startswith(("model.", "tokenizer."))}
    fields |= {"model.pretrained": "new", "data.train": ["words.jsonl"], "decode.temperature": TEMPERATURE}
    ours = ours | ({"kl_weight": kl_weight, "reference": "reference"} if kl_weight else {})
    trainer = jaxformer.Trainer(fields | {f"objective.grpo.{name}": value for name, value in ours.items()})
    batch, state, gradient = with_completions(trainer.batch(0), VOCAB, 0), trainer.init(), gradient_of(trainer)
    old = jaxformer.load("old")
    batch["sampled_log_probs"] = jax.jit(lambda x: completion_log_probs(Model.of(old.config, x), batch)[0])(old.params)
    given = (
        [ids[is_real].tolist() for ids, is_real in zip(batch["prompts"], batch["prompt_mask"], strict=True)],
        [batch["targets"][at][batch["weights"][at] != 0].tolist() for at in np.ndindex(batch["rewards"].shape)],
        batch["rewards"].ravel().tolist(),
    )
    theirs = theirs | {"beta": kl_weight, "temperature": TEMPERATURE, "max_completion_length": NEW_TOKENS}
    for sampler in ("new", "old"):
        expected_loss = peer("peer_trl.loss_and_gradient", kind, sampler, *given, **theirs)
        expected = by_path(jaxformer.load("gradient").params)
        gradients, means = gradient(state, batch | {"fresh": np.full(8, sampler == "new")})
        assert (means["clipped_share"] > 0.01) == (sampler == "old")
        gaps = [abs(x - expected[path]).max() for path, x in by_path(gradients).items()]
        loss = means["surrogate"] + means.get("kl_penalty", 0)
        print(f"loss off by {abs(loss - expected_loss):.1e}, gradient by {max(gaps):.1e}")
        assert loss == pytest.approx(expected_loss, abs=1e-5)
        assert max(gaps) < 1e-5 < 1e-3 * max(abs(x).max() for x in expected.values())
