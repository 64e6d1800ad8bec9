"""Bulk noise is ChaCha20's, is normal, and never repeats."""

import numpy as np
import pytest
import torch
from randomgen import ChaCha
from scipy import stats

from trl_unlearn.privacy import noise
from trl_unlearn.privacy.mechanisms import set_noisy_gradients

CPU = torch.device("cpu")
DEVICES = [CPU, pytest.param(torch.device("cuda"), marks=pytest.mark.gpu)]


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_the_cipher_equals_an_independent_one(device):
    # RFC 8439, A.1, first vector.
    assert noise.chacha20(bytes(32), 1, device).cpu().numpy().tobytes()[:8].hex() == (
        "76b8e0ada0f13d90"
    )
    key = np.random.default_rng(0).bytes(32)
    theirs = ChaCha(key=int.from_bytes(key, "little"), rounds=20).random_raw(8 * 300)
    assert noise.chacha20(key, 300, device).cpu().numpy().tobytes() == theirs.tobytes()


def assert_independent_normals(draws):
    """A true sample fails once in about a hundred million."""
    assert stats.kstest(draws, "norm").pvalue > 1e-9
    assert abs(draws.std() - 1) < 6 / np.sqrt(2 * len(draws))
    assert len(np.unique(draws)) > len(draws) - 3
    half = len(draws) // 2
    for power in (1, 2):
        assert abs(np.corrcoef(draws[: 2 * half].reshape(2, -1) ** power)[0, 1]) < 6 / half**0.5


def test_the_ciphers_stream_becomes_normal():
    bits = noise.chacha20(bytes(32), 2**15, CPU).view(torch.int64)
    assert_independent_normals(noise.box_muller(bits).numpy())


def test_extreme_bits_give_finite_noise_past_nine_deviations():
    draws = noise.box_muller(torch.tensor([0, 2**63 - 1, -(2**63), 0, 0, 0]))
    assert draws.isfinite().all()
    assert draws.max() > 9


@pytest.mark.parametrize("device", DEVICES, ids=str)
def test_each_of_many_weights_gets_its_own_noise(device):
    weight, rng, steps = torch.zeros(2 * noise.BULK + 5).double(), np.random.default_rng(0), []
    for _ in range(2):
        set_noisy_gradients([weight], torch.zeros_like(weight, device=device), 6, 2, rng)
        steps.append(weight.grad.numpy() / 3)
    assert_independent_normals(np.concatenate(steps))


def test_another_device_draws_its_own_noise_from_a_new_key(monkeypatch):
    keys, cipher, rng = [], noise.chacha20, np.random.default_rng(0)
    monkeypatch.setattr(noise, "chacha20", lambda *given: keys.append(given[0]) or cipher(*given))
    for _ in range(2):
        draws = noise.secret_normals(noise.BULK + 3, torch.device("meta"), rng)
    assert (draws.is_meta, draws.dtype, len(draws)) == (True, torch.float64, noise.BULK + 3)
    assert len(set(keys)) == 2
