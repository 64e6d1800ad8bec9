"""Action masks, from the environment and from logs to exports."""

import csv
import functools

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import LEARNS, TINY, TINY_PLANNER, model_bytes, replay, stop_at, summary
from tensordict import TensorDict

import trl_unlearn
from trl_unlearn import UserError
from trl_unlearn.core.errors import RunError

WAYS = ("observation", "info", "method")
MASKS = np.int8([[1, 1, 0], [0, 1, 1], [0, 0, 0]])
SHARDS = TINY | {"method": "sharded", "unlearning.shards": 2, "roster": list("abcdef")}
SHARDS = {key: SHARDS[key] for key in SHARDS.keys() - {"log", "checkpoint"}}
LOGGED = {"device": "cpu", "steps": 400, "lr": 1e-2, "gamma": 0.5, "network.hidden": [16]}
LOGGED |= {"unlearning.shards": 2, "dqn.target_every": 10, "batch_size": 32, "eval.every": 0}


class Tempting(gym.Env):
    """Two steps. In the second, action 0 would pay most, but is illegal. The end allows nothing."""

    action_space = gym.spaces.Discrete(3)

    def __init__(self, way="info", masks=MASKS):
        self.way, self.masks, self.observation_space = way, masks, gym.spaces.Discrete(3)
        if way == "observation":
            parts = {"action_mask": gym.spaces.MultiBinary(3), "state": self.observation_space}
            self.observation_space = gym.spaces.Dict(parts)
        if way == "method":
            self.action_masks = lambda: self.masks[self.state]

    def show(self):
        mask = {"action_mask": self.masks[self.state]}
        seen = mask | {"state": self.state} if self.way == "observation" else self.state
        return seen, mask if self.way == "info" else {}

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return self.show()

    def step(self, action):
        assert self.way is None or self.masks[self.state][action], "an illegal action"
        reward = [[0, -1, 5], [5, -2, -3]][self.state][action]
        self.state += 1
        seen, info = self.show()
        return seen, float(reward), self.state == 2, False, info


class Shuffled(gym.Env):
    """The mask is random, and the observation says nothing of it. An illegal action raises."""

    action_space, observation_space = gym.spaces.Discrete(4), gym.spaces.Box(0, 1, (2,))

    def show(self):
        self.mask = self.np_random.permutation([True, True, False, False])
        return self.np_random.random(2, np.float32), {"action_mask": self.mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert self.mask[action], "an illegal action"
        self.time += 1
        seen, info = self.show()
        return seen, -float(action), False, self.time == 9, info

    def mentor(self, observation):
        assert observation.shape == (2,)
        return int(self.mask.argmax())


class StrictTaxi(gym.Wrapper):
    def __init__(self):
        super().__init__(gym.make("Taxi-v4", max_episode_steps=30))

    def step(self, action):
        assert self.unwrapped.action_mask(self.unwrapped.s)[action], "an illegal action"
        return self.env.step(action)


def illegal_on_taxi(run):
    steps, taxi = replay(run), gym.make("Taxi-v4").unwrapped
    states, actions = steps["observation"][..., 0].ravel(), steps["action"].ravel()
    paired = zip(states.tolist(), actions.tolist(), strict=True)
    return sum(not taxi.action_mask(int(state))[action] for state, action in paired)


def write_log(path, masks=True):
    """Tempting's episodes. A few take the illegal action, so its value is known to be high."""
    rows = []
    for episode in range(40):
        for state, action in enumerate([episode % 2, episode // 2 % 3]):
            row = {"user_id": f"p{episode}", "obs_0": state, "next_obs_0": state + 1}
            row |= {"action": action, "terminated": state == 1}
            row["reward"] = [[0, -1, 5], [5, -2, -3]][state][action]
            for at in range(3 * masks):
                row[f"action_mask_{at}"] = bool(MASKS[state, at])
                row[f"next_action_mask_{at}"] = MASKS[state + 1, at]
            rows.append(row)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return str(path)


@pytest.fixture(scope="module")
def shuffled_run(tmp_path_factory):
    return trl_unlearn.train("dqn", TINY, env=Shuffled, out=tmp_path_factory.mktemp("m") / "run")


@pytest.mark.parametrize(
    ("way", "double", "n_step"),
    [("observation", True, 1), ("info", False, 1), ("method", True, 3)],
)
def test_the_td_target_takes_the_best_legal_action(train, way, double, n_step):
    settings = {"gamma": 0.5, "dqn.double": double, "dqn.n_step": n_step, "dqn.loss": "mse"}
    env = Tempting(way)
    agent = trl_unlearn.load(train("dqn", LEARNS, settings, env=functools.partial(Tempting, way)))
    q_values = agent.q_values(env.reset()[0], action_mask=None if way == WAYS[0] else MASKS[0])
    # Over several steps, the return is that of the random play, which is -2.5 in the second.
    later = 0.5 * (-2 if n_step == 1 else -2.5)
    assert q_values == pytest.approx([later, later - 1, -np.inf], abs=0.2)


@pytest.mark.parametrize("mode", ["rwt", "pool"])
@pytest.mark.parametrize("method", ["dqn", "tabular"])
def test_an_action_that_pays_in_a_source_is_not_counted_on_where_it_is_illegal(train, method, mode):
    """The source's episodes of one step show that the illegal action pays 5."""

    class Ending(Tempting):
        def reset(self, *, seed=None, options=None):
            self.state = 1
            return self.show()

    settings = {"method": "tabular", "steps": 300, "planner.every": 50, "planner.horizon": 2}
    settings = LEARNS | {"method": "dqn"} if method == "dqn" else settings
    both = {"gamma": 0.5, "transfer.mode": mode, "exploration.end": 1, "eval.every": 0}
    agent = trl_unlearn.load(train(settings, both, env=Tempting, source=lambda: Ending(None)))
    assert agent.q_values(1)[0] > 2
    assert agent.q_values(0)[:2] == pytest.approx([-1, -2], abs=0.3)


@pytest.mark.parametrize(
    "settings",
    [
        TINY | {"method": "dqn", "seeds": [0, 1]},
        TINY_PLANNER | {"method": "tabular", "transfer": {}},
        SHARDS,
    ],
    ids=lambda settings: settings["method"],
)
def test_no_illegal_action_is_taken_on_taxi(train, settings):
    run = train(settings, env=StrictTaxi)
    assert trl_unlearn.eval(run, episodes=2, env=StrictTaxi)["return"] >= -30


@pytest.mark.parametrize("ratio", ["known", "counts", "kernel", "classifier"])
def test_taxi_keeps_its_density_ratios_and_its_exact_score(train, ratio):
    transfer = {"mode": "rwt", "ratio": 1, "density_ratio.method": ratio, "guard": True}
    env = {"env.id": "Taxi-v4", "transfer.source.id": "Taxi-v4", "eval.max_steps": 5}
    env["transfer.mode"] = "rwt"
    run = train("dqn", TINY, env, {"transfer": transfer, "steps": 40, "dqn.n_step": 1})
    assert illegal_on_taxi(run) == 0
    # A legal policy never pays the fine of 10 that random play does.
    assert summary(run)["metrics"]["eval/optimality"] > 0.7


@pytest.mark.parametrize(
    "settings",
    [
        TINY | {"method": "dqn", "mentor.id": "env", "mentor.regret": True},
        TINY | {"method": "dqn", "mentor.id": "env", "gate.substitute": True, "gate.radius": 9},
        TINY_PLANNER | {"method": "kernel", "transfer": {}},
        {"method": "mentored", "mentor.id": "env", "steps": 60, "gate.radius": 9},
        {"method": "hedge", "mentor.id": "env", "steps": 60, "gate.radius": 9},
        SHARDS | {"mentor.id": "env"},
        LOGGED | {"method": "logged", "steps": 20, "data.generated_episodes": 8},
    ],
    ids=lambda settings: settings["method"],
)
def test_every_method_acts_and_is_exported_under_the_mask(train, settings):
    run = train(settings, env=Shuffled)
    trl_unlearn.eval(run, episodes=2, env=Shuffled)
    agent, env = trl_unlearn.load(run), Shuffled()
    starts = [env.reset(seed=seed) for seed in range(30)]
    seen = torch.tensor(np.array([each for each, _ in starts]))
    masks = torch.tensor(np.array([info["action_mask"] for _, info in starts]))
    actions = [agent.act(each, info["action_mask"], guess=True) for each, info in starts]
    assert masks[range(30), actions].all()
    exported = trl_unlearn.export(run, with_personal_data=True)
    program = torch.export.load(exported / "policy.pt2").module()
    for result in (agent.module(seen, action_mask=masks), program(seen, masks)):
        assert (result[0] if isinstance(result, tuple) else result).tolist() == actions


def test_a_gate_asks_where_only_an_illegal_action_is_familiar(train):
    settings = {"gate.substitute": True, "gate.radius": 9, "eval.every": 0}
    run = train("dqn", TINY, settings, env=Tempting, mentor=lambda _state: 1)
    agent = trl_unlearn.load(run)
    assert agent.act_or_ask(0, action_mask=[1, 1, 0]) == 1
    assert agent.act_or_ask(0, action_mask=[1, 0, 0]) == "ask"
    action, ask = agent.module([0, 0], action_mask=[[1, 1, 0], [1, 0, 0]])
    assert (action.tolist(), ask.tolist()) == ([1, 0], [False, True])


def test_a_mentor_must_answer_legally_and_an_agent_as_mentor_does(train, shuffled_run):
    with pytest.raises(RunError, match="0, is forbidden by the action mask"):
        train("dqn", TINY, env=Tempting, mentor=lambda _state: 0)
    run = train("dqn", TINY, {"mentor.run": str(shuffled_run)}, env=Shuffled)
    assert summary(run)["metrics"]["mentor/queries"] > 0


@pytest.mark.slow
def test_workers_and_a_stop_change_no_bit(train, shuffled_run):
    run = train("dqn", TINY, "speed.workers=1", env=Shuffled, callback=stop_at(50))
    trl_unlearn.resume(run, env=Shuffled)
    assert model_bytes(run) == model_bytes(shuffled_run)


def test_shards_forget_exactly(train):
    run = train(SHARDS, env=Shuffled)
    trl_unlearn.forget(run, "b", env=Shuffled)
    assert model_bytes(run) == model_bytes(train(SHARDS, "exclude_users=[b]", env=Shuffled))


@pytest.mark.parametrize("settings", [TINY | {"method": "dqn", "roster": list("abc")}, SHARDS])
def test_a_run_that_began_without_masks_resumes_and_forgets_without(train, monkeypatch, settings):
    settings = settings | {"env.id": "Taxi-v4", "env.kwargs": {"max_episode_steps": 9}}
    with monkeypatch.context() as before:
        before.setattr("trl_unlearn.methods.rl.environments.with_any_mask", lambda plain, _: plain)
        run = train(settings, "eval.every=0", callback=stop_at(50))
        without = train(settings, "eval.every=0", "exclude_users=[b]")
    trl_unlearn.resume(run)
    trl_unlearn.forget(run, "b", retrain=settings["method"] == "dqn")
    assert model_bytes(run) == model_bytes(without)
    assert trl_unlearn.load(run).act(0) in range(6)


def test_looking_for_a_mask_gives_no_one_another_episode(train):
    resets = []

    class Counted(Tempting):
        def reset(self, *, seed=None, options=None):
            resets.append(options["user_id"])
            return super().reset()

    train("dqn", TINY, "eval.every=0", "steps=20", env=Counted)
    assert resets == [str(user) for user in range(10)]


def test_the_wrapper_turns_masks_off_and_noisy_needs_it(train):
    ignoring = "env.wrappers=[trl_unlearn.envs:IgnoreActionMask]"
    run = train("dqn", TINY, "env.id=Taxi-v4", "eval.max_steps=5", ignoring)
    assert illegal_on_taxi(run) > 0
    assert "eval/optimality" in summary(run)["metrics"]
    with pytest.raises(UserError, match=r"noisy cannot honour.*IgnoreActionMask"):
        train({"method": "noisy"}, env=Tempting)


@pytest.mark.parametrize("way", ["info", "method"])
@pytest.mark.parametrize(
    ("masks", "kind", "message"),
    [
        ([[1, 1]] * 3, UserError, "2 entries, and there are 3 actions"),
        ([[0, 1, 2]] * 3, UserError, "1 for a legal action"),
        ([[0, 0, 0]] * 3, UserError, "allows no action"),
        ([[1, 1, 0], [0, 0, 0]], RunError, "at step 1.*allows no action"),
        ([[1, 1, 0], None], RunError, "has neither"),
    ],
)
def test_a_bad_mask_is_named(train, way, masks, kind, message):
    with pytest.raises(kind, match=message):
        train("dqn", TINY, "eval.every=0", env=functools.partial(Tempting, way, masks))


def test_a_mask_that_comes_late_or_by_part_or_from_the_source_alone_is_refused(train):
    class Late(Tempting):
        def reset(self, *, seed=None, options=None):
            return super().reset()[0], {}

    class ByPart(Shuffled):
        action_space = gym.spaces.MultiDiscrete([2, 2])

    with pytest.raises(UserError, match="after a reset too"):
        train("dqn", TINY, env=Late)
    with pytest.raises(UserError, match="each choice of each part"):
        train("dqn", TINY, env=ByPart)
    with pytest.raises(UserError, match="source has an action mask and env has none"):
        train("dqn", TINY, "transfer.mode=pool", env=lambda: Tempting(None), source=Tempting)


def test_runs_with_and_without_masks_lend_each_other_steps(train):
    plain = functools.partial(Tempting, None)
    for theirs, ours in ((plain, Tempting), (Tempting, plain)):
        transfer = {"mode": "pool", "source.run": str(train("dqn", TINY, env=theirs))}
        assert summary(train("dqn", TINY, {"transfer": transfer}, env=ours))["finished"]


def test_an_agent_that_was_trained_with_masks_needs_one(shuffled_run, tmp_path):
    agent, seen = trl_unlearn.load(shuffled_run), np.float32([0.5, 0.5])
    for mask, message in (
        (None, "trained with action masks"),
        ([0] * 4, "allows no action"),
        ([1] * 3, r"3 entries|shape \(3,\)"),
        ([0, 1, 2, 3], "1 for a legal action"),
    ):
        for act in (agent.act, agent.module):
            with pytest.raises(UserError, match=message):
                act(seen, action_mask=mask)
    (file := tmp_path / "rows.csv").write_text("obs_0,obs_1\n0,0\n")
    with pytest.raises(UserError, match="action_mask_0 to action_mask_3"):
        trl_unlearn.predict(shuffled_run, file)


@pytest.mark.parametrize("way", [None, "info"])
def test_any_agent_honours_a_mask_that_it_is_given(train, tmp_path, way):
    run = train("dqn", TINY, env=functools.partial(Tempting, way))
    agent, only = trl_unlearn.load(run), np.eye(3, dtype=int)
    assert [agent.act(0, action_mask=mask) for mask in only] == [0, 1, 2]
    header = "obs_0,action_mask_0,action_mask_1,action_mask_2\n"
    (file := tmp_path / "rows.csv").write_text(header + "0,0,0,1\n0,true,no,0\n0,0,1,0\n")
    assert trl_unlearn.predict(run, file) == {"action": [2, 0, 1]}
    file.write_text(header + "0,0,0,0\n")
    with pytest.raises(UserError, match=r"line 2.*allows no action"):
        trl_unlearn.predict(run, file)


def test_a_mask_inside_the_observation_is_used_without_being_passed(train):
    run = train("dqn", TINY, env=functools.partial(Tempting, "observation"))
    agent, only = trl_unlearn.load(run), torch.eye(3, dtype=torch.uint8)
    assert [agent.act({"action_mask": mask.numpy(), "state": 0}) for mask in only] == [0, 1, 2]
    batch = {"action_mask": only, "state": torch.zeros(3, dtype=torch.int64)}
    program = torch.export.load(trl_unlearn.export(run) / "policy.pt2").module()
    assert agent.module(batch).tolist() == program(batch).tolist() == [0, 1, 2]
    with pytest.raises(UserError, match="allows no action"):
        agent.act({"action_mask": [1, 0, 0], "state": 0}, action_mask=[0, 1, 1])


def test_torchrl_and_onnx_take_the_mask(shuffled_run):
    from torchrl.data import Binary
    from torchrl.envs import GymWrapper, default_info_dict_reader

    env, agent = (
        GymWrapper(Shuffled(), categorical_action_encoding=True),
        trl_unlearn.load(shuffled_run),
    )
    with pytest.raises(UserError, match='needs "action_mask"'):
        agent.module.for_env(env)
    spec = {"action_mask": Binary(4, dtype=torch.bool)}
    env.set_info_dict_reader(default_info_dict_reader(["action_mask"], spec))
    only, seen = torch.eye(4, dtype=torch.bool), torch.zeros(4, 2)
    data = TensorDict({"observation": seen, "action_mask": only}, [4])
    assert agent.module.for_env(env)(data)["action"].tolist() == [0, 1, 2, 3]

    onnxruntime = pytest.importorskip("onnxruntime")
    folder = trl_unlearn.export(shuffled_run, format="onnx")
    session = onnxruntime.InferenceSession(folder / "policy.onnx")
    (actions,) = session.run(None, {"observation": seen.numpy(), "action_mask": only.numpy()})
    assert actions.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("env", [None, Tempting])
def test_a_logs_masks_bound_its_td_targets_and_outlast_a_deletion(train, tmp_path, env):
    settings = LOGGED | {"data.path": write_log(tmp_path / "log.csv"), "conservatism": 0}
    run = train("exact_dqn_logged", settings, env=env)
    trl_unlearn.forget(run, "p3", env=env)
    agent, (first, second) = trl_unlearn.load(run), ([0], [1]) if env is None else (0, 1)
    assert agent.q_values(first)[:2] == pytest.approx([-1, -2], abs=0.2)
    assert agent.q_values(second).argmax() == 0
    assert agent.act(second, MASKS[1]) == 1


def test_a_log_that_disagrees_with_its_environment_about_masks_is_named(train, tmp_path, caplog):
    short = LOGGED | {"steps": 20}
    path = write_log(tmp_path / "plain.csv", masks=False)
    train("exact_dqn_logged", short, {"data.path": path}, env=Tempting)
    assert "has no action_mask columns" in caplog.text
    path = write_log(file := tmp_path / "masked.csv")
    train("exact_dqn_logged", short, {"data.path": path}, env=lambda: Tempting(None))
    assert "are not read" in caplog.text
    with pytest.raises(UserError, match="3 action_mask columns, and there are 4 actions"):
        train("exact_dqn_logged", short, {"data.path": path, "data.actions": 4})
    file.write_text(file.read_text().replace("next_action_mask", "other"))
    with pytest.raises(UserError, match="0 next_action_mask columns"):
        train("exact_dqn_logged", short, {"data.path": path})


STACK = {"gymnasium.wrappers:FrameStackObservation": {"stack_size": 2}}
FLATTEN = "gymnasium.wrappers:FlattenObservation"


class Twice(Tempting):
    """Gives its mask both in the observation and in the info."""

    def __init__(self):
        super().__init__("observation")

    def show(self):
        return super().show()[0], {"action_mask": self.masks[self.state]}


@pytest.mark.parametrize("wrappers", [[STACK], [FLATTEN], [STACK, FLATTEN]])
def test_a_mask_that_a_wrapper_stacks_or_hides_must_come_beside_too(train, wrappers):
    with pytest.raises(UserError, match=r"Observation (changes|hides).*info.*IgnoreActionMask"):
        train("dqn", TINY, {"env.wrappers": wrappers}, env=lambda: Tempting("observation"))
    run = train("dqn", TINY, {"env.wrappers": wrappers}, env=Twice)
    assert trl_unlearn.eval(run, episodes=1)["return"] <= -2


def test_a_flattened_mask_is_refused_in_a_source_and_at_any_depth(train):
    def flattened(env):
        return lambda: gym.wrappers.FlattenObservation(env())

    def nested():
        space = gym.spaces.Dict(inner=(env := Tempting("observation")).observation_space)
        return gym.wrappers.TransformObservation(env, lambda seen: {"inner": seen}, space)

    hidden = flattened(lambda: Tempting("observation"))
    with pytest.raises(UserError, match="source: FlattenObservation hides"):
        train("dqn", TINY, env=flattened(Twice), source=hidden)
    with pytest.raises(UserError, match="env: FlattenObservation hides"):
        train("dqn", TINY, env=flattened(nested))


class Reversed(gym.ActionWrapper):
    def action(self, action):
        return 2 - action


class ReversedWithItsMask(Reversed):
    def action_masks(self):
        return MASKS[self.unwrapped.state][::-1]


@pytest.mark.parametrize("way", WAYS)
def test_an_action_wrapper_over_a_mask_must_give_its_own(train, way):
    with pytest.raises(UserError, match=r"env: Reversed changes actions.*action_masks\(\)"):
        train("dqn", TINY, env=lambda: Reversed(Tempting(way)))
    with pytest.raises(UserError, match="source: Reversed changes actions"):
        train("dqn", TINY, env=lambda: Tempting(way), source=lambda: Reversed(Tempting(way)))
    records = replay(train("dqn", TINY, env=lambda: ReversedWithItsMask(Tempting(way))))
    states = records["observation"][..., -4].long().numpy()
    assert MASKS[states, 2 - records["action"].numpy()].all()


@pytest.mark.parametrize("way", ["info", "method"])
def test_a_resumed_run_stops_at_a_late_mask(train, way):
    class Later(Tempting):
        def reset(self, *, seed=None, options=None):
            self.is_masked = int(options["user_id"]) >= 30
            return super().reset()

        def show(self):
            self.way = way if self.is_masked and self.state else None
            return super().show()

        def action_masks(self):
            return self.masks[self.state] if self.way == "method" else None

    run = train("dqn", TINY, "eval.every=0", env=lambda: Later(None), callback=stop_at(20))
    with pytest.raises(RunError, match=r"at step 61.*after a reset too"):
        trl_unlearn.resume(run, env=lambda: Later(None))


def _unimplemented(_env):
    raise NotImplementedError


@pytest.mark.parametrize(
    "member",
    [False, MASKS, {"start": [1, 0, 0]}, lambda _env, state: MASKS[state], _unimplemented],
    ids=["flag", "table", "dict", "of a state", "abstract"],
)
def test_what_is_only_named_like_the_mask_method_is_passed_over(train, member):
    kind = type("Alike", (Tempting,), {"action_masks": member})
    run = train("dqn", TINY, "steps=20", env=lambda: kind(None))
    assert trl_unlearn.load(run).act(0) in range(3)


@pytest.mark.parametrize("way", ["info", "method"])
def test_a_mask_that_the_first_person_lacks_stops_the_run(train, way):
    """Or else the run would go without masks because of someone whom it might forget."""

    class ByPerson(Tempting):
        def reset(self, *, seed=None, options=None):
            self.way = None if options["user_id"] == "a" else way
            return super().reset()

        def action_masks(self):
            return self.masks[self.state] if self.way == "method" else None

    with pytest.raises(RunError, match=r"had none at its first reset.*IgnoreActionMask"):
        train(SHARDS, "eval.every=0", env=lambda: ByPerson(None))
