"""Reads draws, densities and a likelihood off a user's Pyro model and guide, by tracing them."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pyro
import torch
from pyro import distributions, poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import Tensor
from torch.distributions import biject_to

from trl_unlearn.core.errors import UserError

logger = logging.getLogger(__name__)

# The value at each of the guide's random sites, with a first axis for the draws or without.
Draws = dict[str, Tensor]
# A Pyro trace's `sample` sites, by name.
SampleSites = dict[str, dict[str, Any]]

DRAWS_PER_PASS = 256


class Programs:
    """A model with its erased rows, and a fitted guide, as functions of a batch of draws.

    Densities are in the unconstrained space. A KL is the same in any space, and there a density
    has a finite peak, which a Gamma's or a Beta's own need not have.
    """

    @torch.enable_grad()
    def __init__(
        self,
        model: Callable[..., Any],
        guide: Callable[..., Any],
        erased: tuple[Any, ...] | dict[str, Any],
        sites: Collection[str] | None,
    ) -> None:
        if not isinstance(erased, tuple | dict):
            raise UserError("erased must be the model's arguments, as a tuple or a dict")
        args, kwargs = ((), erased) if isinstance(erased, dict) else (erased, {})
        self._model, self._guide = (functools.partial(f, *args, **kwargs) for f in (model, guide))
        # The store as it is now: it may be cleared, or filled by another fit, during unlearning.
        self._store = pyro.get_param_store().get_state()
        _require_own_weights(guide, self._store["params"])

        in_model = self._trace(self._model)
        self._observed = _observed_sites(in_model, sites)
        _require_each_row_once(in_model, self._observed)
        before, in_guide = _weight_names(guide, self._store), self._trace(self._guide)
        if _weight_names(guide, self._store) != before:
            raise UserError("the guide had no parameters, or Pyro's store lost them: fit it first")
        self._random = _random_sites(in_guide, in_model)
        frames = [frame for site in in_guide.values() for frame in site["cond_indep_stack"]]
        self._draw_dim = min([0, *(frame.dim for frame in frames if frame.vectorized)]) - 1

        draw = {name: site["value"].detach() for name, site in self._random.items()}
        _require_no_point_estimates(self._replay(draw), self._random)
        self.weights = _leaves(self._log_density(draw))
        if not self.weights:
            raise UserError("the guide has no parameter that requires a gradient")
        if not self._log_likelihood(draw).isfinite():  # Pyro checks the rows here: vmap cannot.
            raise UserError("the erased rows' log likelihood is not finite: do they hold a NaN?")
        self._old_weights = [each.detach().clone() for each in self.weights]
        self._is_vectorised = self._can_vectorise()

    def sample(self, count: int) -> Draws:
        """Draw from the guide as it is now, with reparameterised gradients."""
        if self._is_vectorised:
            return self._sample_in_plate(count)[0]
        traces = [self._trace(self._guide) for _ in range(count)]
        return {name: torch.stack([at[name]["value"] for at in traces]) for name in self._random}

    def centre(self, draws: Draws) -> Draws:
        """Return one draw at their unconstrained mean, which is near the peak of most guides."""
        to_support = {name: biject_to(site["fn"].support) for name, site in self._random.items()}
        return {name: to(to.inv(draws[name]).mean(0))[None] for name, to in to_support.items()}

    def log_density(self, draws: Draws) -> Tensor:
        """Return the guide's log density of each draw, differentiable in its weights too."""
        return self._for_each(self._log_density, draws)

    def old_log_density(self, draws: Draws) -> Tensor:
        """Return the log density of each draw under the guide as it was at the start."""
        with _swapped(self.weights, self._old_weights):
            return self._through_draws_alone(self._log_density, draws)

    def log_likelihood(self, draws: Draws) -> Tensor:
        """Return the log likelihood of the erased rows at each draw. Each row counts once."""
        return self._through_draws_alone(self._log_likelihood, draws)

    def _trace(self, program: Callable[[], Any]) -> SampleSites:
        with pyro.get_param_store().scope(self._store):
            nodes = poutine.trace(program).get_trace().nodes
        return {name: site for name, site in nodes.items() if site["type"] == "sample"}

    def _replay(self, draw: Draws) -> SampleSites:
        return self._trace(poutine.condition(self._guide, draw))

    def _log_density(self, draw: Draws) -> Tensor:
        sites = self._replay(draw)
        return torch.stack([_unconstrained_log_prob(sites[name]).sum() for name in draw]).sum()

    def _log_likelihood(self, draw: Draws) -> Tensor:
        in_guide = self._replay(draw).items()
        latents = {name: site["value"] for name, site in in_guide if not site_is_subsample(site)}
        sites = self._trace(poutine.condition(self._model, latents))
        return torch.stack([_row_log_probs(sites[name]).sum() for name in self._observed]).sum()

    def _for_each(self, function: Callable[[Draws], Tensor], draws: Draws) -> Tensor:
        if self._is_vectorised:
            return _vmapped(function, draws)
        each_draw = zip(*draws.values(), strict=True)
        return torch.stack([function(dict(zip(draws, each, strict=True))) for each in each_draw])

    def _through_draws_alone(self, function: Callable[[Draws], Tensor], draws: Draws) -> Tensor:
        """Apply `function` so that gradients reach the draws, and no parameter that it reads.

        Its gradient is taken at once, since the old weights are in place only for a moment.
        """
        if not any(each.requires_grad for each in draws.values()):
            with torch.no_grad():
                return self._for_each(function, draws)
        copies = {name: each.detach().requires_grad_() for name, each in draws.items()}
        values = self._for_each(function, copies)
        gradients = torch.autograd.grad(values.sum(), [*copies.values()], materialize_grads=True)
        values = values.detach()
        for each, gradient in zip(draws.values(), gradients, strict=True):
            values = values + ((each - each.detach()) * gradient).reshape(len(values), -1).sum(1)
        return values

    def _sample_in_plate(self, count: int) -> tuple[Draws, SampleSites]:
        sites = self._trace(pyro.plate("_draws", count, dim=self._draw_dim)(self._guide))
        shapes = {name: site["value"].shape for name, site in self._random.items()}
        return {name: sites[name]["value"].reshape(count, *shapes[name]) for name in shapes}, sites

    def _can_vectorise(self) -> bool:
        """Whether a plate draws from the guide correctly, and `vmap` can run both programs."""
        try:
            draws, sites = self._sample_in_plate(count := 7)
            parts = [_unconstrained_log_prob(sites[name]).reshape(count, -1) for name in draws]
            one_by_one = _vmapped(self._log_density, draws)
            torch.testing.assert_close(torch.cat(parts, 1).sum(1), one_by_one, rtol=1e-3, atol=1e-3)
            _vmapped(self._log_likelihood, draws)
        except Exception as error:  # A fault that is not the batch's shows again without one.
            logger.warning("draws are taken one at a time, as a batch fails: %.200s", error)
            return False
        return True


def _vmapped(function: Callable[[Draws], Tensor], draws: Draws) -> Tensor:
    with pyro.validation_enabled(False):  # Its checks branch on values, which `vmap` cannot do.
        values: Tensor = torch.vmap(function, chunk_size=DRAWS_PER_PASS)(draws)
    return values


def _unconstrained_log_prob(site: dict[str, Any]) -> Tensor:
    """Return a site's log density after the change of variables that removes its constraint."""
    distribution, value = site["fn"], site["value"]
    to_support, log_prob = biject_to(distribution.support), distribution.log_prob(value)
    jacobian = to_support.log_abs_det_jacobian(to_support.inv(value), value)
    total: Tensor = log_prob + jacobian.reshape(*log_prob.shape, -1).sum(-1)
    return total


def _own_scale(site: dict[str, Any]) -> Any:
    """Return a site's scale without the factor by which a plate makes a batch stand for all."""
    frames = site["cond_indep_stack"]
    return site["scale"] * math.prod(each.size / (each.full_size or each.size) for each in frames)


def _row_log_probs(site: dict[str, Any]) -> Tensor:
    log_prob = site["fn"].log_prob(site["value"])
    weighted: Tensor = scale_and_mask(log_prob, _own_scale(site), site["mask"])
    return weighted


def _is_delta(site: dict[str, Any]) -> bool:
    distribution = site["fn"]
    while hasattr(distribution, "base_dist"):
        distribution = distribution.base_dist
    return isinstance(distribution, distributions.Delta)


def _latent(sites: SampleSites) -> SampleSites:
    return {
        name: site
        for name, site in sites.items()
        if not (site["is_observed"] or site_is_subsample(site))
    }


def _observed_sites(in_model: SampleSites, named: Collection[str] | None) -> list[str]:
    """Return the names of the sites that make up the likelihood, or refuse a doubtful one."""
    observed = [name for name, at in in_model.items() if at["is_observed"] and not _is_delta(at)]
    if not observed:
        raise UserError("the model observes nothing: erased must include the rows' targets")
    if named is None:
        plates = {name: {at.name for at in in_model[name]["cond_indep_stack"]} for name in observed}
        most = max(plates.values(), key=len)
        for name in observed:
            if plates[name] != most or (not most and site_is_factor(in_model[name])):
                raise UserError(f"{name!r} may be a prior: name the rows' own sites in sites=")
        return observed
    names = {named} if isinstance(named, str) else set(named)
    if not names or not names <= set(observed):
        raise UserError(f"sites must be some of the model's observed sites, {observed}")
    return [name for name in observed if name in names]


def _require_each_row_once(in_model: SampleSites, observed: list[str]) -> None:
    """Refuse a likelihood that is not the plain sum over the erased rows, given shared values."""
    for name, site in in_model.items():
        if site_is_subsample(site) and (site["fn"].subsample_size or math.inf) < site["fn"].size:
            raise UserError(
                f"the plate {name!r} picks its rows at random, and each erased row must count "
                "once: pass it no subsample_size here, or pass subsample= in its place"
            )
    for name in observed:
        site = in_model[name]
        plates, given = set(site["cond_indep_stack"]), torch.as_tensor(site["value"]).shape
        modelled = site["fn"].batch_shape + site["fn"].event_shape
        if given and torch.broadcast_shapes(given, modelled).numel() > given.numel():
            raise UserError(
                f"the site {name!r} has the shape {tuple(modelled)} and its obs "
                f"{tuple(given)}, so a row would count more than once: make them the same"
            )
        in_plates = math.prod(each.size for each in plates if each.vectorized)
        if plates and site_is_factor(site) and site["fn"].batch_shape.numel() > in_plates:
            raise UserError(
                f"the factor {name!r} has more entries than its plates, so a row would count "
                "more than once: check the shapes"
            )
        if not torch.as_tensor(scale := _own_scale(site)).dim() and abs(scale - 1) > 1e-6:
            raise UserError(
                f"the site {name!r} is scaled by {float(scale):g}, and each erased row must count "
                "once: leave the scale out here, or give a tensor with each row's own weight"
            )
        for other, latent in _latent(in_model).items():
            if plates and plates <= set(latent["cond_indep_stack"]):
                raise UserError(
                    f"{other!r} is a latent value for each row, and only those that the rows "
                    "share can be unlearned: sum it out of the model"
                )


def _random_sites(in_guide: SampleSites, in_model: SampleSites) -> SampleSites:
    """Return the sites at which the guide draws. Its Delta sites follow from those."""
    if missing := _latent(in_model).keys() - _latent(in_guide).keys():
        raise UserError(f"the guide does not sample {sorted(missing)}, which the model does")
    random = {name: site for name, site in _latent(in_guide).items() if not _is_delta(site)}
    if not random:
        raise UserError("the guide is a point estimate, and has no density to unlearn from")
    for name, site in random.items():
        if not site["fn"].has_rsample:
            raise UserError(f"the guide's site {name!r} is not continuous and reparameterised")
    return random


def _require_no_point_estimates(replayed: SampleSites, random: Collection[str]) -> None:
    for name, site in _latent(replayed).items():
        if name not in random and site["value"].requires_grad:
            raise UserError(
                f"the guide computes {name!r} from its parameters, so its density there is not "
                "known: sample it from a distribution that has them"
            )


def _weight_names(guide: Callable[..., Any], store: dict[str, Any]) -> set[str]:
    """Return the names of the guide's parameters. Pyro makes them when a guide first runs."""
    return set(guide.state_dict() if isinstance(guide, torch.nn.Module) else store["params"])


def _require_own_weights(guide: Callable[..., Any], stored: dict[str, Tensor]) -> None:
    """Refuse a guide, such as a deep copy, to which Pyro's store would give another's weights."""
    if isinstance(guide, pyro.nn.PyroModule) and not pyro.settings.get("module_local_params"):
        for name, own in guide.named_parameters(guide._pyro_name):
            if stored.get(name := name.removesuffix("_unconstrained"), own) is not own:
                raise UserError(
                    f"Pyro's store has another fit's {name!r}, which would replace this guide's: "
                    "call pyro.clear_param_store() first"
                )


def _leaves(value: Tensor) -> list[Tensor]:
    """Return the trainable tensors behind `value`, be they a module's, the store's or loose."""
    leaves, seen, waiting = [], set(), [value.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
            leaves += [node.variable] if hasattr(node, "variable") else []
    return leaves


@contextmanager
def _swapped(weights: list[Tensor], values: list[Tensor]) -> Iterator[None]:
    """Give the weights other values for a while. Pyro's guides cannot be copied safely."""
    own = [each.data for each in weights]
    try:
        for weight, value in zip(weights, values, strict=True):
            weight.data = value
        yield
    finally:
        for weight, value in zip(weights, own, strict=True):
            weight.data = value
