"""Fits a Gaussian posterior by natural gradients, with no sampling noise."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from trl_unlearn.bayes.design import Design
from trl_unlearn.bayes.likelihoods import Noise
from trl_unlearn.bayes.sites import sites_of
from trl_unlearn.core.state import State
from trl_unlearn.ops.gaussians import (
    Gaussian,
    LinAlgError,
    Sites,
    conjugate_gain,
    divergence,
    identity_like,
    natural_step,
    prior_divergence,
)

# The KL of the next whole step, below which the fit has converged.
TOLERANCE = 1e-11
MEMORY = 6
HALVINGS = 20


class _Point(NamedTuple):
    gaussian: Gaussian
    sites: Sites
    elbo: float


class NaturalGradient:
    """Natural-gradient ascent in which no step lowers the ELBO. `rows_visited` counts the work."""

    def __init__(self, design: Design, gaussian: Gaussian | None, is_diagonal: bool) -> None:
        self._design, self._is_started = design, gaussian is not None
        self.gaussian = gaussian or Gaussian.prior(design.size, design.device, is_diagonal)
        self.elbo, self.has_converged, self.rows_visited = math.nan, False, 0
        self._point: _Point | None = None
        self._rate = 1.0
        self._history: list[Tensor] = []

    @property
    def gradient(self) -> Tensor:
        """The gradient of all the rows' expected log likelihood."""
        return self._here().sites.gradient

    def step(self, batch: Design | None = None, rate: float = 1.0) -> None:
        """Take a step on all the rows, or one of at most `rate` on a `batch` of them."""
        if isinstance(self._design.likelihood, Noise):
            self._solve()
        elif not self._is_started:
            # From the prior, a wide one would saturate every row. This is Newton's step from zero.
            narrow = replace(self.gaussian, precision=self.gaussian.precision * 1e12)
            first = natural_step(narrow, self._measure(narrow, batch).sites)
            self._move(self._measure(first, batch), batch)
        elif batch is not None:
            start = self._measure(self.gaussian, batch)
            self._move(self._search(start, rate, batch)[0] or start, batch)
        else:
            self._whole_step()
        self._is_started = True

    def _measure(self, gaussian: Gaussian, batch: Design | None = None) -> _Point:
        rows = self._design if batch is None else batch
        sites = sites_of(rows, gaussian).times(len(self._design) / len(rows))
        self.rows_visited += len(rows)
        return _Point(gaussian, sites, sites.value - prior_divergence(gaussian))

    def _here(self) -> _Point:
        self._point = self._point or self._measure(self.gaussian)
        return self._point

    def _move(self, point: _Point, batch: Design | None = None) -> None:
        self.gaussian, self.elbo = point.gaussian, point.elbo
        self._point = point if batch is None else None

    def _solve(self) -> None:
        start = self._measure(self.gaussian)
        self.gaussian = natural_step(start.gaussian, start.sites)
        self.elbo = start.elbo + conjugate_gain(start.gaussian, self.gaussian)
        self.has_converged = True

    def _whole_step(self) -> None:
        here = self._here()
        self.elbo = here.elbo
        try:
            aim = natural_step(here.gaussian, here.sites)
            if divergence(aim, here.gaussian) < TOLERANCE:
                self.has_converged = True
                return
            latest = torch.stack([_flat(here.gaussian), _flat(aim)])
            self._history = [*self._history, latest][-MEMORY:]
            if len(self._history) > 1:
                leap = self._measure(_extrapolated(here.gaussian, torch.stack(self._history)))
                if _is_no_worse(leap, here):
                    self._move(leap)
                    return
        except LinAlgError:
            pass  # A shorter step stays positive definite.
        self._history = self._history[-1:]
        found, rate = self._search(here, self._rate)
        self._rate, self.has_converged = min(1.0, 1.5 * rate), found is None
        self._move(found or here)

    def _search(
        self, start: _Point, rate: float, batch: Design | None = None
    ) -> tuple[_Point | None, float]:
        for _ in range(HALVINGS):
            try:
                found = self._measure(natural_step(start.gaussian, start.sites, rate), batch)
                if _is_no_worse(found, start):
                    return found, rate
            except LinAlgError:
                pass
            rate /= 2
        return None, rate

    def state(self) -> State:
        """Return all the state but the Gaussian."""
        history = [] if self.has_converged else self._history
        return {
            "is_started": self._is_started,
            "has_converged": self.has_converged,
            "rate": self._rate,
            "history": {str(at): each for at, each in enumerate(history)},
        }

    def load_state(self, state: State) -> None:
        self._is_started, self.has_converged = state["is_started"], state["has_converged"]
        history, self._rate = state["history"], state["rate"]
        self._history = [
            history[str(at)].to(self._design.device, copy=True) for at in range(len(history))
        ]


def _is_no_worse(new: _Point, old: _Point) -> bool:
    return new.elbo >= old.elbo - 1e-13 * abs(old.elbo)


def _flat(gaussian: Gaussian) -> Tensor:
    return torch.cat([gaussian.mean[:, None], replace(gaussian, is_diagonal=False).scale], 1)


def _extrapolated(here: Gaussian, history: Tensor) -> Gaussian:
    """Return Anderson's extrapolation from the last steps, given each one's start and aim.

    Where classes nearly separate, the mean and the spread must grow together: plain steps crawl.
    """
    starts, aims = history.unbind(1)
    moves = torch.linalg.solve_triangular(starts[-1][:, 1:], aims - starts, upper=True).flatten(1)
    changes = moves[:-1] - moves[-1]
    gram = changes @ changes.T
    mix = torch.linalg.solve(
        gram + 1e-10 * gram.trace() * identity_like(gram), -changes @ moves[-1]
    )
    mixed = aims[-1] + torch.tensordot(mix, aims[:-1] - aims[-1], 1)
    factor = torch.linalg.solve_triangular(mixed[:, 1:], identity_like(here.precision), upper=True)
    return replace(here, mean=mixed[:, 0].contiguous(), precision=factor.T @ factor)
