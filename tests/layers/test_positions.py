import math

import jax.numpy as jnp
import numpy as np
import pytest

from jaxformer.layers.positions import Relative, Rotary


def test_rotary_angles_stay_exact_in_bfloat16():
    positions = np.array([[256, 257, 4095]])
    unit = jnp.broadcast_to(jnp.arange(128) < 64, (1, 3, 1, 128)).astype(jnp.bfloat16)
    angles = positions[0, :, None] * 10_000.0 ** -(np.arange(64) / 64)
    rotated = np.asarray(Rotary().rotate(unit, positions), float)[0, :, 0]
    np.testing.assert_allclose(rotated, np.hstack([np.cos(angles), np.sin(angles)]), atol=1e-2)


def test_linear_scaling_divides_positions():
    x = np.random.default_rng(0).normal(size=(1, 2, 1, 8)).astype(np.float32)
    scaled = Rotary(scaling="linear", factor=4.0).rotate(x, np.array([[8, 40]]))
    np.testing.assert_allclose(scaled, Rotary().rotate(x, np.array([[2, 10]])), atol=1e-5)


def test_llama3_scaling_by_wavelength():
    expected = []
    for frequency in 500_000.0 ** -(np.arange(64) / 64):
        wavelength = 2 * math.pi / frequency
        blend = (8192 / wavelength - 1) / 3
        between = (1 - blend) * frequency / 8 + blend * frequency
        expected.append(frequency if wavelength < 2048 else frequency / 8 if wavelength > 8192 else between)
    np.testing.assert_allclose(Rotary(base=500_000.0, scaling="llama3", factor=8.0).frequencies(128), expected)


def test_yarn_keeps_fast_waves_stretches_slow_ones_and_sharpens():
    yarn = Rotary(scaling="yarn", factor=4.0, original_length=4096)
    # In 4,096 positions, pair 20.9 of 64 turns 32 times and pair 45.03 turns once.
    ratios = yarn.frequencies(128) / Rotary().frequencies(128)
    np.testing.assert_allclose(ratios, np.interp(np.arange(64), [20, 46], [1, 0.25]))
    assert yarn.rotate(jnp.ones((1, 1, 1, 8)), np.array([[0]])).max() == pytest.approx(1 + 0.1 * math.log(4))


def test_t5_buckets():
    distances = jnp.array([0, 1, 15, 16, 18, 19, 32, 64, 112, 113, 5000])
    assert Relative().bucket(distances, causal=True).tolist() == [0, 1, 15, 16, 16, 17, 21, 26, 30, 31, 31]
    both_ways = jnp.array([0, 7, 8, 16, 64, 500, -1, -16, -500])
    assert Relative().bucket(both_ways, causal=False).tolist() == [0, 7, 8, 10, 14, 15, 17, 26, 31]
