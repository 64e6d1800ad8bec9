"""Fits a posterior one step at a time: first its Gaussian, and then any flow."""

import math
from dataclasses import dataclass, replace

import torch

from trl_unlearn.bayes.design import Design
from trl_unlearn.bayes.guides import Guide, Posterior, mirrored_noise
from trl_unlearn.bayes.natural import NaturalGradient
from trl_unlearn.bayes.program import elbo
from trl_unlearn.bayes.sites import sites_of
from trl_unlearn.core.errors import RunError
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.state import State, load_moments, moments_of
from trl_unlearn.ops.gaussians import LinAlgError
from trl_unlearn.ops.schedules import cosine

DRAWS = 64
BATCH_STEPS = 20
# Gradients through more rows than this at once would take much memory for little gain.
SAMPLED_ROWS = 2048


@dataclass(frozen=True)
class FitSettings:
    """How to fit a posterior. `family` is diagonal, full or flow."""

    family: str
    layers: int
    steps: int
    lr: float
    batch_size: int | None
    seed: int


class Fit:
    """The optimisation of one posterior, from the prior or from `start`."""

    def __init__(
        self, design: Design, settings: FitSettings, start: Posterior | None = None
    ) -> None:
        self._design, self._settings, self.taken = design, settings, 0
        self._is_warm, self._flow = start is not None, start.flow if start else {}
        self._natural = NaturalGradient(
            design, start.gaussian if start else None, settings.family == "diagonal"
        )
        self._guide: Guide | None = None
        self._sampled_rows, self.elbo = 0, math.nan

    @property
    def has_converged(self) -> bool:
        """Whether the Gaussian has converged. A flow trains on after that."""
        return self._natural.has_converged

    @property
    def is_done(self) -> bool:
        is_flow = self._settings.family == "flow"
        return self.taken >= self._settings.steps or (self.has_converged and not is_flow)

    @property
    def rows_visited(self) -> int:
        return self._natural.rows_visited + self._sampled_rows

    @property
    def posterior(self) -> Posterior:
        if self._guide is not None:
            return self._guide.snapshot()
        layers = self._settings.layers if self._settings.family == "flow" else 0
        return Posterior(self._natural.gaussian, self._flow, layers)

    def step(self) -> None:
        settings, is_halfway = self._settings, 2 * self.taken >= self._settings.steps
        try:
            if settings.family == "flow" and (self.has_converged or is_halfway):
                self._flow_step()
            else:
                self._natural_step()
        except LinAlgError:
            self.elbo = math.nan
        if not math.isfinite(self.elbo):
            raise RunError(
                f"at step {self.taken + 1}, the ELBO is not finite; data.standardise, a smaller "
                "model.prior_scale or, for a flow, a lower lr may help"
            )
        self.taken += 1

    def _natural_step(self) -> None:
        """Step on a mini-batch at first, and then on all rows: erasing needs each counted once."""
        settings, batch = self._settings, self._design
        if not self._is_warm and self.taken < min(BATCH_STEPS, settings.steps // 4):
            batch = batch.batch(settings.batch_size, generator(settings.seed, "batch", self.taken))
        self._natural.step(None if batch is self._design else batch, 2 / (2 + self.taken))
        self.elbo = self._natural.elbo

    def _begin_flow(self) -> Guide:
        self._guide = Guide(self.posterior, self._settings.seed)
        self._adam = torch.optim.Adam(self._guide.parameters(), foreach=True)
        return self._guide

    @torch.enable_grad()
    def _flow_step(self) -> None:
        settings, gaussian = self._settings, self._natural.gaussian
        guide, rng = self._guide or self._begin_flow(), generator(settings.seed, "flow", self.taken)
        batch = self._design.batch(settings.batch_size or SAMPLED_ROWS, rng)
        repeats = len(self._design) / len(batch)
        value, weights = elbo(batch, guide, mirrored_noise(rng, DRAWS, gaussian.mean), repeats)
        if batch is not self._design:
            # This has a mean of zero, and cancels the part of the batch's noise that is linear.
            error = self._natural.gradient - repeats * sites_of(batch, gaussian).gradient
            value = value + (weights.mean(0) - gaussian.mean) @ error
        self._adam.param_groups[0]["lr"] = settings.lr * cosine(self.taken, settings.steps)
        self._adam.zero_grad()
        (-value).backward()
        self._adam.step()
        self.elbo, self._sampled_rows = float(value.detach()), self._sampled_rows + len(batch)

    def state(self) -> State:
        """Return all that `resumed` needs but the posterior."""
        return {
            "taken": self.taken,
            "elbo": self.elbo,
            "rows_visited": self.rows_visited,
            "natural": self._natural.state(),
            "adam": {} if self._guide is None or self.is_done else moments_of(self._adam),
        }

    @classmethod
    def resumed(
        cls, design: Design, settings: FitSettings, posterior: Posterior, state: State
    ) -> "Fit":
        fit = cls(design, settings, posterior)
        fit._is_warm, fit.taken, fit.elbo = False, state["taken"], state["elbo"]
        fit._sampled_rows = state["rows_visited"]
        fit._natural.load_state(state["natural"])
        if state["adam"]:
            fit._begin_flow()
            load_moments(fit._adam, state["adam"])
        return fit


def repair_settings(settings: FitSettings, start: Posterior) -> FitSettings:
    """Return the settings to go on from `start`. A trained flow needs fewer, smaller steps."""
    if not start.flow:
        return settings
    return replace(settings, steps=max(2, settings.steps // 2), lr=settings.lr / 2)
