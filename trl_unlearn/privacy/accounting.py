"""Computes epsilon from the noise, and the noise from epsilon.

`noise` is a multiple of the sensitivity. `extra_rho` is the zCDP cost of Gaussian releases beside
training, such as held-out metrics.
"""

import functools
import math
import warnings
from collections.abc import Callable

import numpy as np
from scipy import optimize, special

from trl_unlearn.core.interfaces import Array
from trl_unlearn.privacy.from_opacus import PRVAccountant, rdp

# Fractional orders are slow to compute under sampling, and matter only at a large epsilon.
ORDERS = np.unique([1.05, 1.1, 1.25, 1.5, 1.75, 2.5, 3.5, *np.geomspace(2, 8192, 90).round()])
MAX_SAMPLED_ORDER = 512
# Past these the PRV accountant's grid is too large, or its rounding comes near delta.
PRV_MAX_EPSILON, PRV_MIN_DELTA, PRV_MAX_STEPS = 50.0, 1e-10, 100_000


def flip_chance(epsilon: float) -> float:
    return float(special.expit(-epsilon))


def from_rdp(curve: object, delta: float) -> float:
    with warnings.catch_warnings(action="ignore"):  # An order at the edge is loose, but valid.
        return max(0.0, float(rdp.get_privacy_spent(orders=ORDERS, rdp=curve, delta=delta)[0]))


def zcdp_epsilon(rho: float, delta: float) -> float:
    return from_rdp(rho * ORDERS, delta)


def pursuit_rho(noise: float, steps: int, period: int) -> float:
    """Return the zCDP cost of sparse pursuit, which chooses a support every `period` steps.

    In zCDP a step's values cost 1 / (2 noise²), and a choice `period` times that. An exponential
    mechanism of scale b on scores that move by c costs (c / b)² / 2 (Cesar and Rogers, 2021), and a
    choice's s draws have b = noise · c · √(s / period).
    """
    return (steps + period * math.ceil(steps / period)) / (2 * noise**2)


def pursuit_epsilon(
    noise: float, steps: int, period: int, delta: float, extra_rho: float = 0.0
) -> float:
    return zcdp_epsilon(pursuit_rho(noise, steps, period) + extra_rho, delta)


def peeling_rho(noise: float, sparsity: int) -> float:
    """Return the zCDP cost of `peel`. A noisy maximum costs 2 / noise, and a value 1 / noise."""
    return sparsity * ((2 / noise) ** 2 + (1 / noise) ** 2) / 2


def peeling_epsilon(noise: float, sparsity: int, delta: float, extra_rho: float = 0.0) -> float:
    rho = peeling_rho(noise, sparsity)
    extra = gaussian_epsilon(math.inf, 0, delta, extra_rho) if extra_rho else 0.0
    return min(3 * sparsity / noise + extra, zcdp_epsilon(rho + extra_rho, delta))


def gaussian_epsilon(noise: float, steps: int, delta: float, extra_rho: float = 0.0) -> float:
    """Return the exact epsilon of Gaussian steps without sampling (Balle and Wang, 2018)."""
    mu = math.sqrt(steps / noise**2 + 2 * extra_rho)

    def excess(epsilon: float) -> float:
        far_tail = math.exp(epsilon + special.log_ndtr(-mu / 2 - epsilon / mu))
        return float(special.ndtr(mu / 2 - epsilon / mu) - far_tail - delta)

    if excess(0) <= 0:
        return 0.0
    return float(optimize.brentq(excess, 0, mu**2 / 2 + mu * math.sqrt(-2 * math.log(delta))))


def dp_sgd_curve(noise: float, rate: float, steps: int) -> Array:
    """Return the RDP at `ORDERS` under Poisson sampling. High ones get the unsampled bound."""
    curve, sampled = steps * ORDERS / (2 * noise**2), ORDERS <= MAX_SAMPLED_ORDER
    curve[sampled] = rdp.compute_rdp(
        q=rate, noise_multiplier=noise, steps=steps, orders=ORDERS[sampled]
    )
    return np.asarray(curve)


@functools.lru_cache(maxsize=1024)
def rdp_epsilon(
    noise: float, rate: float, steps: int, delta: float, extra_rho: float = 0.0
) -> float:
    return from_rdp(dp_sgd_curve(noise, rate, steps) + extra_rho * ORDERS, delta)


@functools.lru_cache(maxsize=1024)
def dp_sgd_epsilon(
    noise: float, rate: float, steps: int, delta: float, extra_rho: float = 0.0
) -> tuple[float, str]:
    """Return the lowest bound under Poisson sampling at `rate`, and its accountant's name."""
    bounds = [(gaussian_epsilon(noise, steps, delta, extra_rho), "exact Gaussian composition")]
    if rate < 1:
        bounds.append((rough := rdp_epsilon(noise, rate, steps, delta, extra_rho), "RDP (Opacus)"))
        if 0 < rough < PRV_MAX_EPSILON and delta >= PRV_MIN_DELTA and steps <= PRV_MAX_STEPS:
            history = [(noise, rate, steps)]
            if extra_rho:
                history.append((1 / math.sqrt(2 * extra_rho), 1.0, 1))
            bounds.append((_prv_epsilon(history, delta, rough / 200), "PRV (Opacus)"))
    return min(bounds)


def _prv_epsilon(history: list[tuple[float, float, int]], delta: float, error: float) -> float:
    accountant = PRVAccountant()
    accountant.history = history
    try:
        with warnings.catch_warnings(action="ignore"):
            epsilon = float(accountant.get_epsilon(delta, eps_error=max(error, 0.002)))
    except (RuntimeError, ValueError):
        return math.inf
    return epsilon if epsilon >= 0 else math.inf


def calibrate(epsilon_of: Callable[[float], float], epsilon: float, guess: float = 1.0) -> float:
    """Return about the least noise that keeps to `epsilon`. That very value has been checked."""
    excess = functools.cache(lambda noise: epsilon_of(noise) - epsilon)
    too_little = enough = guess
    while excess(enough) > 0:
        too_little, enough = enough, enough * 1.25
        if enough > 1e9:
            raise ValueError("no noise is enough")
    while excess(too_little) <= 0:
        too_little, enough = too_little / 1.25, too_little
    noise = float(optimize.brentq(excess, too_little, enough, rtol=1e-3))
    while excess(noise) > 0:
        noise *= 1.001
    return noise
