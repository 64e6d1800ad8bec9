"""The gap's fit, and what a moved step is."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from align_helpers import KnownPuck, Puck, SettablePuck, fitted, mover, play, source_model

from trl_unlearn.alignment.fitting import fit_gap
from trl_unlearn.alignment.source_model import SourceModel
from trl_unlearn.alignment.verdict import USELESS, misfit_of, misfit_of_endings, misleads
from trl_unlearn.core.errors import UserError
from trl_unlearn.envs import PhysicsShift, RewardShift


@functools.cache
def model_of(kind):
    return source_model(kind(), 600 if kind is KnownPuck else 2400)


def true_steps(steps, **physics):
    """What a target does from the same observations, with the same actions."""
    return source_model(KnownPuck(**physics), 64).simulator.answers(steps, 0)


@pytest.mark.parametrize(("kind", "slack"), [(KnownPuck, 0.03), (SettablePuck, 0.25), (Puck, 0.25)])
def test_a_moved_step_has_the_targets_outcome_reward_and_ending(kind, slack):
    model, physics = model_of(kind), {"wind": 0.15, "motor": 0.06}
    assert model.asks == (kind is not Puck)
    steps = play(Puck(), 1000, 2)
    moved, wanted = mover(model, Puck(**physics))(steps), true_steps(steps, **physics)
    for name in ("next_observation", "reward", "discount"):
        ours, raw, true = (getattr(each, name) for each in (moved, steps, wanted))
        allowed = 2 * slack if name == "discount" else slack
        assert abs(ours - true).mean() < allowed * abs(raw - true).mean(), name


@pytest.mark.parametrize("kind", [KnownPuck, Puck])
def test_a_source_that_is_right_is_left_as_it_is(kind):
    steps = play(Puck(), 50, 2)
    assert mover(model_of(kind), Puck())(steps) is steps


def test_noise_is_neither_taken_for_a_gap_nor_removed():
    model, steps = source_model(KnownPuck(noise=0.05)), play(Puck(noise=0.05), 50, 2)
    assert (model.asks, model.is_exact) == (True, False)
    assert mover(model, Puck(noise=0.05))(steps) is steps
    shift = mover(model, Puck(noise=0.05, wind=0.1), 2000)(steps).next_observation
    assert shift - steps.next_observation == pytest.approx(0.1, abs=0.01)


def test_rare_large_gaps_that_nothing_predicts_move_nothing():
    class Knocked(Puck):
        def step(self, action):
            self.wind = 0.5 * (self.np_random.random() < 0.1)
            return super().step(action)

    compared, fit = fitted(model_of(KnownPuck), Knocked())
    assert abs(np.linalg.lstsq(compared.features, compared.gaps)[0]).max() > 0.2
    assert not fit.gap().inputs.any()


def test_the_gap_does_not_depend_on_units():
    units = {"unit": 1000.0, "pay": 1e-3}
    plain = fitted(model_of(KnownPuck), Puck(wind=0.1))[1].gap()
    scaled = fitted(source_model(KnownPuck(**units)), Puck(wind=0.1, **units))[1].gap()
    assert plain.inputs.any()
    assert scaled.inputs == pytest.approx(plain.inputs, abs=1e-3)


def test_a_placeholder_hardly_moves_the_fit():
    model, real = model_of(KnownPuck), play(Puck(wind=0.1), 400, 1)
    clean = fitted(model, Puck(wind=0.1))[1].gap()
    real.observation[::80], real.next_observation[7::80] = -9999, -9999
    found = fit_gap(model, model.compare(real, 0), 200).gap()
    assert np.linalg.norm(found.inputs - clean.inputs) < 0.15 * np.linalg.norm(clean.inputs)


def test_a_negated_reward_is_turned_round_and_its_start_misleads():
    model, steps = source_model(KnownPuck(pay=-1.0)), play(Puck(pay=-1.0), 50, 2)
    compared, fit = fitted(model, Puck())
    assert mover(model, Puck())(steps).reward == pytest.approx(-steps.reward, abs=0.01)
    assert misleads(model, compared, fit)
    assert misfit_of(model, compared, fit) < 0.05
    assert not misleads(model_of(KnownPuck), *fitted(model_of(KnownPuck), Puck(wind=0.1, pay=5)))


@pytest.mark.parametrize("offset", [0, 5])
@pytest.mark.parametrize("pay", [1, -1])
def test_an_offset_does_not_change_whether_a_start_misleads(pay, offset):
    model = source_model(RewardShift(SettablePuck(pay=pay), offset=offset), 200)
    assert misleads(model, *fitted(model, RewardShift(Puck(), offset=-offset))) == (pay < 0)


class NoisyPay(KnownPuck):
    def step(self, action):
        seen, reward, *rest = super().step(action)
        return seen, reward + 0.5 * self.np_random.normal(), *rest


@pytest.mark.parametrize("kind", [KnownPuck, NoisyPay])
def test_noise_in_rewards_neither_spoils_a_right_source_nor_drops_it(kind):
    model = source_model(kind())
    for rows in (80, 150, 400):
        compared, fit = fitted(model, NoisyPay(), rows)
        assert not fit.gap().reward.any()
        assert not misleads(model, compared, fit)
        assert misfit_of(model, compared, fit) < USELESS


@pytest.mark.parametrize("kind", [KnownPuck, Puck])
def test_a_source_that_ends_elsewhere_is_useless(kind):
    class Short(Puck):
        def step(self, action):
            seen, reward, _, cut, info = super().step(action)
            return seen, reward, abs(seen[0]) > 0.4, cut, info

    assert misfit_of_endings(model_of(kind), fitted(model_of(kind), Short())[0]) > USELESS
    assert not misfit_of_endings(model_of(kind), fitted(model_of(kind), Puck(wind=0.1))[0])


def test_endings_by_chance_in_both_tasks_are_no_misfit():
    class Leaving(KnownPuck):
        def step(self, action):
            seen, reward, ended, *rest = super().step(action)
            return seen, reward, ended or self.np_random.random() < 0.1, *rest

    model = source_model(Leaving())
    assert not misfit_of_endings(model, fitted(model, Leaving(), 1000)[0])


@pytest.mark.parametrize(("scale", "offset"), [(10, 0), (-1, 0), (0.1, 0), (1, 10)])
def test_a_reward_in_other_units_follows_the_moved_state(scale, offset):
    steps, target = play(Puck(), 200, 2), RewardShift(Puck(wind=0.1), scale, offset)
    wanted = scale * true_steps(steps, wind=0.1).reward + offset
    moved = mover(model_of(KnownPuck), target)(steps).reward
    assert abs(moved - wanted).mean() < 0.05 * wanted.std()


@pytest.mark.parametrize("pay", [-1, 0.1, 10])
def test_a_rare_reward_is_scaled_in_full(pay):
    class Rare(KnownPuck):
        def reward_of(self, _observations, _actions, reached):
            return self.pay * (abs(reached[:, 0]) < 0.015)

        def step(self, action):
            seen, _, *rest = super().step(action)
            return seen, float(self.reward_of(None, None, seen[None])[0]), *rest

    steps = play(Rare(), 1000, 2)
    assert 0 < steps.reward.mean() < 0.03
    moved = mover(source_model(Rare(), 2000), Rare(pay=pay), 2000)(steps)
    assert moved.reward == pytest.approx(pay * steps.reward, abs=0.02)


def test_whole_numbers_with_many_values_are_moved():
    class Ticks(KnownPuck):
        def shown(self):
            return super().shown().round()

    assert fitted(source_model(Ticks(unit=1e4)), Ticks(unit=1e4, wind=0.1))[1].gap().inputs.any()


def test_a_learned_model_moves_nothing_where_the_source_has_never_been():
    model, far = model_of(Puck), play(Puck(), 400, 1)
    far.observation[:, 0] += 50
    far.next_observation[:, 0] += 50.1
    assert not fit_gap(model, model.compare(far, 0), 200).gap().inputs.any()


def test_an_attribute_that_only_shares_a_hooks_name_is_no_hook():
    env = Puck()
    env.ends_at, env.set_observation = 1.0, lambda: None
    assert not source_model(env, 64).simulator.has_hooks


def test_a_source_is_useless_if_its_noise_hides_what_the_target_does():
    model = source_model(KnownPuck(motor=0.0, noise=0.3))
    assert misfit_of(model, *fitted(model, Puck())) > USELESS


@pytest.mark.parametrize(
    "name", ["Pendulum-v1", "Acrobot-v1", "CartPole-v1", "MountainCar-v0", "Hopper-v5"]
)
def test_gymnasiums_tasks_are_asked(name):
    if name == "Hopper-v5":
        pytest.importorskip("mujoco")
    env = gym.make(name)
    model = source_model(RewardShift(env, weights=[1] * env.observation_space.shape[0]), 100)
    assert (model.asks, model.is_exact) == (True, True)
    assert np.median(model.own_errors) < 1e-3


def test_a_task_behind_a_wrapper_that_changes_its_observation_is_not_asked():
    env = gym.make("Pendulum-v1")
    doubled = gym.wrappers.TransformObservation(env, lambda seen: 2 * seen, env.observation_space)
    stacked = gym.wrappers.FrameStackObservation(gym.make("CartPole-v1"), 2)
    assert not any(source_model(each, 100).asks for each in (doubled, stacked))


def test_a_heavier_pendulum_is_aligned():
    heavy = PhysicsShift(gym.make("Pendulum-v1"), g=14, m=1.6)
    _, fit = fitted(source_model(gym.make("Pendulum-v1"), 400), heavy)
    assert fit.outputs[2].after < 0.05 * fit.outputs[2].before
    assert not fit.gap().reward.any()


@pytest.mark.parametrize(
    ("hook", "wrong", "cause"),
    [
        ("set_observation", lambda _seen: None, "does not go as it did"),
        ("set_observation", lambda seen: seen[5], "set_observation fails"),
        ("reward_of", lambda seen, *_: 1 + seen[:, 0], "does not give its own rewards"),
        ("reward_of", lambda *_: 0.0, "one finite value for each"),
        ("ends_at", lambda seen: seen[:, 0] > 0, "holds where its episodes go on"),
    ],
)
def test_a_wrong_hook_is_named(hook, wrong, cause):
    env = KnownPuck()
    setattr(env, hook, wrong)
    with pytest.raises(UserError, match=cause):
        source_model(env, 200)


def test_a_source_model_is_the_same_once_stored():
    model, steps = model_of(Puck), play(Puck(wind=0.1), 20)
    again = SourceModel.from_state(model.steps.encoding, model.simulator, model.state())
    assert all(map(np.array_equal, model.compare(steps, 0), again.compare(steps, 0)))
