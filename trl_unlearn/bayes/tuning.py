"""Learns a frame from a sample of the rows, by raising the ELBO."""

import functools
import hashlib
import itertools
import json
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.cluster.vq import kmeans2
from scipy.spatial.distance import cdist
from torch import Tensor

from trl_unlearn.bayes.design import Design
from trl_unlearn.bayes.exposure import singles_out, spreads_of
from trl_unlearn.bayes.frames import Frame, MakeNetwork
from trl_unlearn.bayes.natural import NaturalGradient
from trl_unlearn.bayes.sites import expected_log_likelihood, marginals
from trl_unlearn.core.errors import RunError, UserError
from trl_unlearn.core.interfaces import Array
from trl_unlearn.core.memory import require_memory
from trl_unlearn.core.seeding import generator
from trl_unlearn.core.table import Table, sample_of
from trl_unlearn.data.encoding import Encoder
from trl_unlearn.data.learning_codes import learn_encoder
from trl_unlearn.ops.gaussians import LinAlgError
from trl_unlearn.ops.schedules import cosine

# Steps and the first learning rate: for a kernel or layers, and for one or two scales alone.
LONG, SHORT = (100, 0.15), (30, 0.4)
# The prior's standard deviation for the log of a scale, around its starting value.
LOG_SPREAD = 1.5
LEAST_NOISE = 1e-3
# About as many copies of the precision are alive during a fit.
MATRICES = 48
NAMES = {
    "variance": "the kernel",
    "lengthscale": "the kernel",
    "points": "the inducing points",
    "noise": "the noise",
    "prior_scale": "the prior's scale",
}


@dataclass(frozen=True)
class ModelSpec:
    """What a config says of the frame. A value that is not `given` is learned."""

    task: str
    scaling: str | None
    sample: int
    kernel: str | None
    inducing: int
    hidden: Sequence[int]
    given: dict[str, object]
    make_network: MakeNetwork
    max_weights: int
    seed: int
    device: torch.device


class FrameLearner:
    """Learns a frame from a table. An earlier frame with the same `origin` would come out again."""

    def __init__(self, spec: ModelSpec, table: Table) -> None:
        self._spec, self._table = spec, table
        sample = self._sample if spec.scaling else table
        self._encoder = learn_encoder(table, sample, spec.task, spec.scaling)
        needed = ["variance", "lengthscale", "points"] if spec.kernel else ["prior_scale"]
        self._needed = needed + ["noise"] * (self._encoder.target["kind"] == "number")
        tuned = [NAMES[name] for name in self._needed if name not in spec.given]
        self._tuned = list(dict.fromkeys(tuned)) + ["the hidden layers"] * bool(spec.hidden)
        codes = {"columns": self._encoder.columns, "target": self._encoder.target}
        digest = hashlib.blake2b(json.dumps(codes).encode(), digest_size=16)
        digest.update(self._sample.prints.tobytes() if self._tuned else b"")
        self.origin = digest.hexdigest()

    @functools.cached_property
    def _sample(self) -> Table:
        return sample_of(self._table, self._spec.sample, self._spec.seed)

    def frame(self) -> tuple[Frame, int]:
        """Return the tuned frame, and how many rows the tuning visited."""
        spec, encoder = self._spec, self._encoder
        if not encoder.width:
            raise UserError("no column has anything to learn from")
        self._require_room(0)
        starts = _starting_values(spec, encoder, self._sample, self._needed)
        values = {
            name: torch.tensor(each, dtype=torch.float64, device=spec.device)
            for name, each in starts.items()
        }
        network = spec.make_network(encoder.width)
        frame = Frame(encoder, spec.kernel, values, network, self._tuned, self.origin)
        self._require_room(frame.likelihood.outputs * frame.basis.width)
        if not self._tuned:
            return frame, 0
        try:
            names = set(values) - set(spec.given)
            frame, visited = _tune(frame, frame.design(self._sample), names)
        except LinAlgError as error:
            raise RunError(
                f"learning {self._tuned[0]} failed; data.standardise=true may help"
            ) from error
        return self.marked(frame), visited

    def _require_room(self, weights: int) -> None:
        if weights > (most := self._spec.max_weights):
            raise UserError(
                f"the model would have {weights:,} weights, and at most {most:,} are supported: "
                "use fewer columns, classes or inducing points, or a narrower network.hidden"
            )
        floats = 2 * len(self._table) * self._encoder.width + MATRICES * weights**2
        require_memory(8 * floats, self._spec.device, "the model")

    def marked(self, frame: Frame) -> Frame:
        """Mark the parts of a frame with this origin that single out a person."""
        is_personal = NAMES["points"] in self._tuned and singles_out(
            frame.values["points"].cpu().numpy(), self._encoder, self._sample
        )
        return replace(frame, encoder=self._encoder, has_personal_points=is_personal)


def _starting_values(
    spec: ModelSpec, encoder: Encoder, sample: Table, needed: list[str]
) -> dict[str, object]:
    sample = encoder.usable(sample)
    rng, inputs = generator(spec.seed, "frame"), encoder.inputs(sample)
    targets, is_number = encoder.targets(sample), "noise" in needed
    size = float(np.sqrt(np.mean(targets**2))) or 1.0
    values: dict[str, object] = {
        "prior_scale": 1.0,
        "variance": size**2 if is_number else 4.0,
        "noise": (float(targets.std()) or size) / 2,
    }
    if spec.kernel:
        _require_width(spec.given, encoder.width)
        spreads = spreads_of(inputs, encoder)
        values["lengthscale"] = spreads * np.sqrt(len(encoder.columns))
        if "points" not in spec.given:
            values["points"] = spreads * _spread_points(inputs / spreads, spec.inducing, rng)
    values = {name: (values | spec.given)[name] for name in needed}
    for at, (before, after) in enumerate(itertools.pairwise([encoder.width, *spec.hidden])):
        values[f"weight_{at}"] = rng.standard_normal((after, before))
        values[f"bias_{at}"] = rng.standard_normal(after) / 2
    return values


def _require_width(given: dict[str, object], width: int) -> None:
    points, scales = given.get("points", []), given.get("lengthscale")
    assert isinstance(points, list)
    for key, rows in (("points", points), ("lengthscale", [scales])):
        if any(isinstance(row, list) and len(row) != width for row in rows):
            raise UserError(f"kernel.{key} should have one number for each of the {width} inputs")


def _spread_points(inputs: Array, count: int, rng: np.random.Generator) -> Array:
    """Return cluster centres, jittered so that a cluster of one is not its row to the digit.

    Each starts at the row nearest to a random place, so that erasing rows moves few of them.
    """
    different = np.unique(inputs, axis=0)
    count = min(count, len(different))
    places, shakes = rng.standard_normal((count, 2, inputs.shape[1])).transpose(1, 0, 2)
    distances = cdist(inputs.mean(0) + inputs.std(0) * places, different)
    starts = []
    for row in distances:
        starts.append(row.argmin())
        distances[:, starts[-1]] = np.inf
    with warnings.catch_warnings(action="ignore"):  # An empty cluster stays where it is.
        centres, _ = kmeans2(inputs, different[starts], minit="matrix")
    shaken: Array = centres + 0.1 * shakes
    return shaken


def _shifted(frame: Frame, shifts: dict[str, Tensor]) -> Frame:
    """Move the frame's values by shifts, in units in which one learning rate suits them all."""
    values = dict(frame.values)
    for name, shift in shifts.items():
        if name == "points":
            values[name] = values[name] + shift * frame.values["lengthscale"] / 8
        elif name == "noise":
            values[name] = values[name] * (shift.exp() + LEAST_NOISE)
        else:
            values[name] = values[name] * shift.exp() if name in NAMES else values[name] + shift
    return replace(frame, values=values)


def _penalty(frame: Frame, shifts: dict[str, Tensor]) -> Tensor:
    """Return the negative log prior of what is tuned."""
    parts = [
        (shift / LOG_SPREAD if name in NAMES else (frame.values[name] + shift) / 2).square().sum()
        for name, shift in shifts.items()
    ]
    return torch.stack(parts).sum() / 2


@torch.enable_grad()
def _tune(start: Frame, design: Design, names: set[str]) -> tuple[Frame, int]:
    """Alternate Adam's steps on the frame with natural steps on a Gaussian posterior."""
    shifts = {
        name: torch.zeros_like(start.values[name], requires_grad=True) for name in sorted(names)
    }
    adam, gaussian, visited = torch.optim.Adam(shifts.values(), betas=(0.8, 0.95)), None, 0

    def now() -> Design:
        frame = _shifted(start, shifts)
        return replace(design, basis=frame.basis, likelihood=frame.likelihood)

    steps, lr = SHORT if names <= {"prior_scale", "noise"} else LONG
    for step in range(steps):
        with torch.no_grad():
            natural = NaturalGradient(now(), gaussian, is_diagonal=False)
            natural.step()
        gaussian, visited = natural.gaussian, visited + natural.rows_visited + len(design)
        adam.zero_grad()
        _penalty(start, shifts).backward()
        moving = now()
        for rows in moving.passes(once=True):
            value = expected_log_likelihood(
                moving.likelihood, *marginals(gaussian, rows), rows.targets
            )
            (-value).backward(retain_graph=True)  # The passes share the kernel's factor.
        adam.param_groups[0]["lr"] = lr * cosine(step, steps)
        adam.step()
    with torch.no_grad():
        return _shifted(start, shifts), visited
