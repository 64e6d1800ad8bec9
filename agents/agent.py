"""The trained agent that `trl_unlearn.load` returns."""

import copy
import functools
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax

from trl_unlearn.agents.action_module import ActionModule
from trl_unlearn.agents.agent_module import AgentModule
from trl_unlearn.agents.masking import logits_of, masked, unmasked
from trl_unlearn.agents.mentor.gate import GatedPolicy, action_values
from trl_unlearn.core.answers import is_ask
from trl_unlearn.core.codecs import Codecs, ObservationCodec
from trl_unlearn.core.errors import UserError
from trl_unlearn.core.interfaces import ActionLogits, Array, Policy
from trl_unlearn.core.masks import NEEDS_A_MASK, NONE_LEGAL, MaskedObservation, read_mask
from trl_unlearn.core.precision import usual_defaults


class Agent:
    """A trained agent, as `trl_unlearn.load` returns it.

    `step` counts from the episode's start. Only a plan for a fixed horizon uses it.
    `action_mask` has a 1 for each legal action. An agent that was trained with masks needs one to
    act, unless it is inside the observation. Any agent with discrete actions honours one.
    """

    def __init__(self, policy: Policy, codecs: Codecs) -> None:
        self._policy, self._codecs = policy, codecs

    @property
    def module(self) -> AgentModule:
        """An `nn.Module` from a batch of raw observations to actions, and a TorchRL policy.

        Each access gives a new module, which can serve an environment of its own. They share one
        copy of the weights, so moving them to another device leaves `act` as it was.
        """
        return AgentModule(self._acting).eval()

    @functools.cached_property
    @usual_defaults()
    def _acting(self) -> ActionModule:
        acting = copy.deepcopy(ActionModule(self._policy, self._codecs)).requires_grad_(False)
        return acting.to(next(acting.parameters(), acting.starts).device)

    def q_values(
        self, observation: Any, step: int = 0, *, action_mask: ArrayLike | None = None
    ) -> Array:
        """Return the value of each action, in the action space's order. An illegal one has -inf."""
        if action_mask is None and self._codecs.observations.appends_mask:
            action_mask = np.ones(self._codecs.observations.mask_size, bool)
        policy, rows = self._prepared(observation, action_mask)
        if (values := action_values(policy)) is None:
            raise UserError("this agent has no action values")
        q_values: Array = values.q_values(rows, step)[0, 0]
        if isinstance(actor := unmasked(policy), ActionLogits):
            critic = actor.critic_values(rows[..., : self._codecs.observations.size].copy())[0, 0]
            return np.where(np.isneginf(q_values), q_values, critic)
        return q_values

    def probabilities(self, observation: Any, *, action_mask: ArrayLike | None = None) -> Array:
        """Return a `bc` or `iql` agent's chance of each action. `act` takes the likeliest."""
        policy, rows = self._prepared(observation, action_mask)
        return np.asarray(softmax(logits_of(policy).q_values(rows)[0, 0].astype(float)))

    def act(
        self,
        observation: Any,
        step: int | ArrayLike = 0,
        *,
        action_mask: ArrayLike | None = None,
        guess: bool = False,
    ) -> Any:
        """Return the greedy legal action for one observation, each as the environment has them.

        A mask may also come second, in place of `step`. Where the agent has a gate that would ask,
        this raises a `UserError`. With `guess`, it returns the policy's own action there,
        which no mentor has shown to be safe.
        """
        step, action_mask = _step_and_mask(step, action_mask)
        action = self.act_or_ask(observation, step, action_mask=action_mask)
        if not isinstance(action, str):
            return action
        if not guess:
            raise UserError(
                "the agent's gate allows no action for this observation, so it must ask a mentor: "
                'call act_or_ask, which returns "ask" here, or pass guess=True to act unsafely'
            )
        policy, rows = self._prepared(observation, action_mask)
        assert isinstance(policy, GatedPolicy)
        return self._codecs.actions.decode(policy.policy.act(rows, step)[0, 0].tolist())

    def act_or_ask(
        self, observation: Any, step: int | ArrayLike = 0, *, action_mask: ArrayLike | None = None
    ) -> Any:
        """Return the action, or "ask" where a gate finds the state unfamiliar or not finite."""
        codec = self._codecs.observations
        step, action_mask = _step_and_mask(step, action_mask)
        try:
            policy, rows = self._prepared(observation, action_mask)
        except UserError:
            if isinstance(self._policy, GatedPolicy) and _is_not_finite(observation, codec):
                return "ask"
            raise
        # The mask in the observation, and any that was passed.
        masks = [rows[0, 0, codec.mask]] if codec.mask else []
        masks += [] if action_mask is None else [rows[0, 0, codec.size :]]
        if masks and not np.all(masks, 0).any():
            raise UserError(NONE_LEGAL)
        action = policy.act(rows, step)[0, 0]
        asks = isinstance(policy, GatedPolicy) and is_ask(action)
        return "ask" if asks else self._codecs.actions.decode(action.tolist())

    def _prepared(self, observation: Any, action_mask: ArrayLike | None) -> tuple[Policy, Array]:
        """Return a policy that honours `action_mask`, and the one row `[1, 1, width]` for it."""
        policy, codec, mask = self._policy, self._codecs.observations, None
        if action_mask is not None:
            if not self._codecs.actions.is_discrete:
                raise UserError("an action mask needs discrete actions")
            mask = read_mask(action_mask, self._codecs.actions.count)
            if not codec.appends_mask:
                codec = codec.with_mask({"size": len(mask)})
                policy = masked(policy, codec)
        elif codec.appends_mask:
            raise UserError(NEEDS_A_MASK)
        return policy, self._encoded(observation, mask, codec)[None, None]

    def _encoded(self, observation: Any, mask: Array | None, codec: ObservationCodec) -> Array:
        return codec.encode(observation if mask is None else MaskedObservation(observation, mask))


def _step_and_mask(step: Any, action_mask: ArrayLike | None) -> tuple[int, ArrayLike | None]:
    """Take a sequence in the place of `step` for the action mask."""
    if step is None:
        return 0, action_mask
    if type(step) is int or not np.ndim(step):
        return step, action_mask
    if action_mask is not None:
        raise UserError("step must be one whole number")
    return 0, step


def _is_not_finite(observation: Any, codec: ObservationCodec) -> bool:
    """Return whether it has the space's shape, but a NaN or a number too large for float32."""
    leaves = (replace(leaf, counts=None, is_bytes=False) for leaf in codec.leaves)
    try:
        values = np.concatenate([leaf.read(observation) for leaf in leaves], dtype=float)
    except (LookupError, TypeError, ValueError):
        return False
    return not (np.abs(values) <= np.finfo(np.float32).max).all()
