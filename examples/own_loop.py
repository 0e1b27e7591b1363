"""Does it help a model to read some of its own predictions, as in scheduled sampling (arXiv 1506.03099)?

The batch depends on the weights. `train_by_hand` makes it in a loop of its own. As a callback, the same idea also
checkpoints, resumes, reproduces and sweeps.
"""

import numpy as np

from jaxformer import Experiment, Trainer, generate, grid, load_config, register, setting
from jaxformer.training.callbacks import Callback


def with_predictions(trainer, state, batch, share):
    """Replaces that share of the inputs with what the model predicts from the tokens before them."""
    predicted = trainer.model(state).run(batch).argmax(-1)  # [batch, length]
    rng = np.random.default_rng([trainer.config.seed, int(state.step)])
    replaced = (rng.random(predicted.shape) < share) & (batch["weights"] > 0)
    inputs = batch["inputs"].copy()
    inputs[:, 1:] = np.where(replaced[:, :-1], predicted[:, :-1], inputs[:, 1:])
    return batch | {"inputs": inputs}


def train_by_hand(config, share=0.1):
    trainer = Trainer(config)
    state = trainer.init()
    for _ in range(trainer.config.train.steps):
        batch = with_predictions(trainer, state, trainer.batch(state.step), share)
        state, metrics = trainer.step(state, batch)
    print(f"train/loss {metrics['train/loss']:.3f}, eval/loss {trainer.evaluate(state)['eval/loss']:.3f}")
    return trainer.model(state)


@register("callback", "scheduled_sampling")
class ScheduledSampling(Callback):
    share: float = setting(0.1, "Of the inputs that are the model's own predictions.", minimum=0, maximum=1)

    def before_step(self, step):
        step.batch = with_predictions(step.trainer, step.state, step.batch, self.share)


def get_experiment(steps=150):
    config = load_config(f"lm_tiny:steps={steps}", {"imports": [__file__]})
    return Experiment(config, grid({"train.callbacks": [[], ["scheduled_sampling"]]}))


if __name__ == "__main__":
    print(generate(train_by_hand("lm_tiny"), "import ", max_new_tokens=20)["outputs"][0]["text"])
