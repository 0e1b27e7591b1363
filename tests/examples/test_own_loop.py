import runpy

import numpy as np
from support import ROOT

import jaxformer
from jaxformer.models.weights import sha256

FILE = str(ROOT / "examples" / "own_loop.py")


def test_the_loop_equals_the_callback_and_without_predictions_plain_training(tiny):
    train_by_hand = runpy.run_path(FILE)["train_by_hand"]
    fields = tiny | {"imports": [FILE], "train.callbacks": ["scheduled_sampling"]}
    mixed = jaxformer.train(fields | {"train.scheduled_sampling.share": 0.5}, "mixed")["params_sha256"]
    plain = jaxformer.train(tiny, "plain")["params_sha256"]
    assert [sha256(train_by_hand(tiny, share).params) for share in (0.5, 0)] == [mixed, plain]
    assert mixed != plain


def test_each_replaced_input_is_the_prediction_from_the_true_tokens_before_it(tiny):
    trainer = jaxformer.Trainer(tiny)
    state, batch = trainer.init(), trainer.batch(0)
    inputs = runpy.run_path(FILE)["with_predictions"](trainer, state, batch, 1.0)["inputs"]
    predicted = trainer.model(state).run({"inputs": batch["inputs"][:, :5]})[:, -1].argmax(-1)
    np.testing.assert_array_equal(inputs[:, 5], np.where(batch["weights"][:, 4], predicted, batch["inputs"][:, 5]))
    assert (inputs[:, 5] != batch["inputs"][:, 5]).any()
