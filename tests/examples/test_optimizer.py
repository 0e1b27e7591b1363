import jax
import numpy as np
from stepping import copy, start, step
from support import ROOT, assert_trees_close

from jaxformer.models.weights import by_path, nested
from jaxformer.training.step import accumulate


def test_it_equals_the_papers_rules_in_float64(tiny):
    lr, decay = 0.01, 0.5
    fields = {"imports": [str(ROOT / "examples/optimizer.py")], "optim.name": "matrix_lion", "optim.average_decay": 0.9}
    setup, state = start(tiny | fields | {"optim.weight_decay": decay, "optim.clip_norm": None})
    weights = {path: x.astype(np.float64) for path, x in by_path(copy(state.params)).items()}
    mean, square, history = dict.fromkeys(weights, 0.0), dict.fromkeys(weights, 0.0), []
    gradient = jax.jit(accumulate, static_argnums=0)
    for t in (1, 2, 3):
        batch = setup.batch(t)
        gradients, _ = gradient(
            setup.compiled.static, state._replace(params=state.optimizer.params), batch, setup.hyperparams
        )
        for path, g in by_path(copy(gradients)).items():
            if path.endswith("kernel"):
                update = 0.2 * np.sign(0.9 * mean[path] + 0.1 * g)
                mean[path] = 0.99 * mean[path] + 0.01 * g
            else:
                mean[path], square[path] = 0.9 * mean[path] + 0.1 * g, 0.95 * square[path] + 0.05 * g**2
                update = mean[path] / (1 - 0.9**t) / (np.sqrt(square[path] / (1 - 0.95**t)) + 1e-8)
            weights[path] = weights[path] - lr * (update + (decay * weights[path] if g.ndim > 1 else 0))
        history.append(dict(weights))
        state, _ = step(setup, state, batch, lr)
    average = {path: np.average([w[path] for w in history], 0, [0.9**2, 0.9, 1]) for path in weights}
    assert_trees_close(state.params, nested(average))
