"""Finds a run's mentor, and turns whatever goes wrong with it into a stop."""

import json
import reprlib
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any

import gymnasium as gym
import torch

from trl_unlearn.agents.agent import Agent
from trl_unlearn.configs.mentor import MentorSection
from trl_unlearn.core.errors import MentorError, UserError
from trl_unlearn.core.importing import import_attribute
from trl_unlearn.core.interfaces import Array, Mentor
from trl_unlearn.methods.lookup import method_of
from trl_unlearn.methods.rl.environments import EnvFactory, require_same_spaces
from trl_unlearn.methods.rl.stored import Acts, require_playable, stored_policy
from trl_unlearn.methods.user_objects import UserObjects
from trl_unlearn.store.opening import only_seed, open_run, read_whole_model
from trl_unlearn.training.signals import Interrupted, interruptible

# As a `Mentor`, but it also takes any action mask, and gives the action as the environment has it.
Advice = Callable[[gym.Env[Any, Any], str, Any, Array | None], Any]


def open_mentor(keys: MentorSection, user_objects: UserObjects, targets: EnvFactory) -> Mentor:
    advise, actions = _advice(keys, user_objects, targets), targets.codecs.actions
    codec = targets.codecs.observations
    is_main_thread = threading.current_thread() is threading.main_thread()
    if keys.timeout and not (hasattr(signal, "setitimer") and is_main_thread):
        raise UserError("mentor.timeout needs the main thread of a Unix process")

    def ask(env: gym.Env[Any, Any], place: str, observation: Any) -> Any:
        mask = None if codec.mask is None else codec.encode(observation)[codec.mask] != 0
        if codec.appends_mask:
            observation = observation.observation
        try:
            with _within(keys.timeout) if keys.timeout else nullcontext(), interruptible():
                answer = advise(env, place, observation, mask)
        except _TooLate:
            raise MentorError(f"the mentor gave no answer in {keys.timeout:g} s") from None
        except Interrupted:
            raise MentorError("the mentor was interrupted") from None
        except MentorError:
            raise
        except (Exception, SystemExit) as error:
            raise MentorError(f"the mentor failed: {type(error).__name__}: {error}") from error
        try:
            action = actions.checked(answer)
        except ValueError as error:
            raise MentorError(
                f"the mentor's answer, {reprlib.repr(answer)}, is not an action in "
                f"{targets.first.action_space}{f': {error}' * (not actions.is_discrete)}"
            ) from None
        if mask is not None and not mask[action]:
            raise MentorError(
                f"the mentor's answer, {reprlib.repr(answer)}, is forbidden by the action mask"
            )
        return action

    return ask


def _advice(keys: MentorSection, user_objects: UserObjects, targets: EnvFactory) -> Advice:
    if keys.run is not None:
        try:
            return _of_agent(_trained(keys.run, targets))
        except UserError as error:
            raise UserError(f"mentor.run: {error}") from error
    assert keys.id is not None
    given = user_objects.mentor_for(keys.id)
    if keys.is_a_person:
        return _ask_at_the_terminal
    if isinstance(given, str) and given.lower() == "env":
        if not targets.first.has_wrapper_attr("mentor"):
            raise UserError("env has no mentor of its own: set mentor.id or mentor.run")
        return lambda env, _place, seen, _mask: env.get_wrapper_attr("mentor")(seen)
    if isinstance(given, str) and ":" in given:
        given = import_attribute(given)
    if isinstance(given, Agent):
        return _of_agent(given)
    if not callable(given):
        raise UserError(
            f"mentor.id: {keys.id!r} is not terminal, env, or a function as module:function"
        )
    return lambda _env, _place, seen, _mask: given(seen)


def _trained(run: str, targets: EnvFactory) -> Agent:
    folder, config = open_run(run)
    if not isinstance(method := method_of(config), Acts):
        raise UserError(f"{folder.path} is a {config.method} run, which cannot be a mentor")
    if not method.is_stationary:
        raise UserError(f"{folder.path} is a {config.method} run, whose actions depend on the step")
    model = read_whole_model(only_seed(folder, config))
    require_playable(model, run)
    policy, codecs = stored_policy(method, model, UserObjects(), torch.device("cpu"))
    require_same_spaces(codecs, run, targets.codecs, "env")
    return Agent(policy, codecs)


def _of_agent(agent: Agent) -> Advice:
    def advise(_env: gym.Env[Any, Any], _place: str, observation: Any, mask: Array | None) -> Any:
        if isinstance(action := agent.act_or_ask(observation, action_mask=mask), str):
            raise MentorError("the mentor is an agent with a gate, and would itself have to ask")
        return action

    return advise


def _ask_at_the_terminal(
    env: gym.Env[Any, Any], place: str, observation: Any, mask: Array | None
) -> Any:
    shown = "" if mask is None else f"\nAction mask: {mask.astype(int)}"
    question = f"In {place}: {observation}{shown}\nYour action in {env.action_space}: "
    print(question, end="", file=sys.stderr, flush=True)
    if not (line := sys.stdin.readline()):
        print(file=sys.stderr)
        raise MentorError("the mentor has left the terminal")
    try:
        return json.loads(line)
    except ValueError:
        return line.strip()


class _TooLate(BaseException):
    """The mentor's time is up. It is no Exception, which the mentor's own code might catch."""


@contextmanager
def _within(seconds: float) -> Iterator[None]:
    """Raise `_TooLate` by an alarm, since a thread that waits for input could not be stopped."""

    def ring(_number: int, _frame: FrameType | None) -> None:
        raise _TooLate

    previous = signal.signal(signal.SIGALRM, ring)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
