"""A Bayesian model, and the record of its fit that unlearning needs."""

import math
from dataclasses import asdict, dataclass

import numpy as np
import torch

from trl_unlearn.bayes.exposure import exposes_a_row
from trl_unlearn.bayes.frames import Frame, MakeNetwork
from trl_unlearn.bayes.guides import Posterior
from trl_unlearn.bayes.predictions import TINY, Prediction, predict
from trl_unlearn.bayes.tallies import RowGradients, Tallies
from trl_unlearn.core.format_1.rows import fitted_with_marks, has_unknown_groups
from trl_unlearn.core.state import State
from trl_unlearn.core.table import Table
from trl_unlearn.data.encoding import Counts

INPUTS_PER_CHUNK = 2**21
STORED_AS = {"row_gradients": "pulls", "has_old_row_gradients": "has_old_pulls"}


@dataclass(frozen=True)
class Model:
    """A frame and the posterior over its weights."""

    frame: Frame
    posterior: Posterior

    @property
    def rows_per_chunk(self) -> int:
        return max(1, INPUTS_PER_CHUNK // max(64, self.frame.encoder.width))

    def predict(self, table: Table, *, latent: bool = False) -> Prediction:
        """Predict each row, on the CPU and in the target's own units."""
        designs = (
            self.frame.design(each, targets=False) for each in table.chunks(self.rows_per_chunk)
        )
        parts = [predict(design, self.posterior, latent) for design in designs]
        mean, std = (torch.cat(each).cpu() for each in zip(*parts, strict=True))
        code = self.frame.encoder.target
        if self.frame.is_conjugate:
            return Prediction(mean / code["factor"] + code["centre"], std / code["factor"])
        return Prediction(mean, std)

    def scores(self, table: Table) -> dict[str, float]:
        """Return the mean negative log likelihood, and accuracy or RMSE. Unknown classes miss."""
        if len(usable := self.frame.encoder.usable(table)):
            table = usable
        mean, std = self.predict(table)
        if self.frame.is_conjugate:
            errors = mean - torch.from_numpy(table.target)
            loss = ((errors / std).square() + math.log(2 * math.pi)) / 2 + std.log()
            return {"rmse": float(errors.square().mean().sqrt()), "loss": float(loss.mean())}
        classes = self.frame.encoder.targets(table).astype(np.int64)
        known = np.flatnonzero(classes >= 0)
        chances, best = mean[known, classes[known]], mean[known].amax(1)
        hits = (chances == best) / (mean[known] == best[:, None]).sum(1)
        loss = -chances.clamp(min=TINY).log().sum() / max(1, len(known))
        return {"accuracy": float(hits.double().sum()) / len(table), "loss": float(loss)}

    def divergence_from(self, retrained: "Model", table: Table) -> float:
        """Return the mean of KL(retrained || self) between their predictions for the rows."""
        aim, own = retrained.predict(table), self.predict(table)
        theirs, ours = (each.frame.encoder.target.get("values", []) for each in (retrained, self))
        if theirs != ours:  # A class has gone with the erased rows.
            places = torch.tensor([[ours.index(each) for each in theirs]]).expand(len(table), -1)
            aim = aim._replace(mean=torch.zeros_like(own.mean).scatter(1, places, aim.mean))
        return float(aim.divergences(own).mean())

    def state(self) -> State:
        return {"frame": self.frame.state(), "posterior": self.posterior.state()}

    @classmethod
    def from_state(cls, state: State, make_network: MakeNetwork, device: torch.device) -> "Model":
        frame = Frame.from_state(state["frame"], make_network, device, state.get("origin", ""))
        return cls(frame, Posterior.from_state(state["posterior"], device))


@dataclass(frozen=True)
class Fitted:
    """A model, with what is known of its fit and of its rows.

    `is_refit` says that the posterior is what a fit to the rows gives in this frame. `kept` names
    what the frame learned from rows that are gone, and `kept_guesses` what a fresh run might guess
    otherwise. `passes` and `tuning_visits` are the work of the last training. If unknown, `elbo` is
    NaN and `tallies` None. `row_gradients` is None in regression, and until the fit ends.
    """

    model: Model
    elbo: float
    counts: Counts
    tallies: Tallies | None
    passes: float
    tuning_visits: int
    row_gradients: RowGradients | None
    is_refit: bool = True
    kept: tuple[str, ...] = ()
    has_old_row_gradients: bool = False
    kept_guesses: tuple[str, ...] = ()

    @property
    def has_personal_posterior(self) -> bool:
        """Whether someone's row could be read off it. Where that is not known, it may be."""
        frame = self.model.frame
        if self.tallies is None:
            return has_unknown_groups(frame.state())
        return frame.is_personal or exposes_a_row(self.tallies.input_holders)

    @property
    def all_kept(self) -> list[str]:
        norms = ["each remaining row's pull on the posterior"] * self.has_old_row_gradients
        return [*self.kept, *self.kept_guesses, *norms]

    def state(self) -> State:
        own = {STORED_AS.get(name, name): each for name, each in vars(self).items()}
        own["pulls"] = self.row_gradients and self.row_gradients.state()
        own["tallies"] = self.tallies and asdict(self.tallies)
        return own | {"model": self.model.state() | {"origin": self.model.frame.origin}}

    @classmethod
    def from_state(cls, state: State, make_network: MakeNetwork, device: torch.device) -> "Fitted":
        state, names = fitted_with_marks(state), {key: name for name, key in STORED_AS.items()}
        fields = {names.get(key, key): each for key, each in state.items()}
        fields |= {name: tuple(state[name]) for name in ("kept", "kept_guesses")}
        fields["model"] = Model.from_state(state["model"], make_network, device)
        fields["row_gradients"] = state["pulls"] and RowGradients.from_state(state["pulls"])
        fields["tallies"] = state["tallies"] and Tallies(**state["tallies"])
        return cls(**fields)
