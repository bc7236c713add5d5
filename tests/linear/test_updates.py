"""The lazy update rules against twins that touch every weight at every step."""

import numpy as np
import pytest

from dasktrain.linear.updates import AdaGrad, Schedule

N, BATCH = 30, 4


def soft_threshold(w, amount):
    return np.sign(w) * np.maximum(np.abs(w) - amount, 0)


def plain_schedule(rule, scale, gradients):
    w = np.zeros_like(gradients[0])
    for t, gradient in enumerate(gradients, 1):
        eta = rule.eta0 / t**rule.power
        w = soft_threshold(w - eta * gradient / BATCH, eta * rule.l1) / (1 + eta * rule.l2)
    return w


def plain_adagrad(rule, scale, gradients):
    w, z, squares = np.zeros((3, *gradients[0].shape))
    scale = scale[:, None]
    h = scale * rule.damping * scale / rule.rate
    for t, gradient in enumerate(gradients, 1):
        squares = squares + gradient**2
        grown = scale * (rule.damping * scale + np.sqrt(squares)) / rule.rate
        z, h = z + gradient - (grown - h) * w, grown
        w = -soft_threshold(z, t * BATCH * rule.l1) / (h + t * BATCH * rule.l2)
    return w


@pytest.mark.parametrize("n_outputs", [1, 3])
@pytest.mark.parametrize(
    ("l1", "l2"), [(0.0, 0.0), (0.0, 0.3), (0.02, 0.0), (0.02, 0.3), (0.0, 1e9)]
)
@pytest.mark.parametrize(("kind", "twin"), [(Schedule, plain_schedule), (AdaGrad, plain_adagrad)])
def test_lazy_penalties_equal_eager_ones(kind, twin, l1, l2, n_outputs):
    rng, rule = np.random.default_rng(0), kind(0.5, 0.5, l1, l2)
    state = np.zeros((N, n_outputs, 2)), rng.random(N) + 0.5, np.zeros(4)
    gradients, every = np.zeros((200, N, n_outputs)), np.arange(N, dtype=np.int32)
    for gradient in gradients:
        rows = every[rng.random(N) < 0.1]
        gradient[rows] = rng.normal(size=(len(rows), n_outputs))
        rule.update(*state, rows, rule.read(*state, rows, float), gradient[rows], BATCH)
    found, expected = rule.read(*state, every, float), twin(rule, state[1], gradients)
    np.testing.assert_allclose(found, expected, atol=1e-10)
    assert (found == 0).any() or not l1
    wanted = rng.normal(size=found.shape) * (rng.random(found.shape) < 0.5)
    rule.write(*state, wanted)
    np.testing.assert_allclose(rule.read(*state, every, float), wanted, atol=1e-10)
