"""Each kind of mentor, what happens when one fails, demonstrations, and tasks without resets."""

import io
import itertools
import signal
import sys
import time

import gymnasium as gym
import numpy as np
import pytest
from forgetting_helpers import write_csv
from helpers import TINY, TINY_TRANSFER, curves, events, job_state, model_bytes, stop_at, summary
from toys import Quiz

import trl_unlearn
from trl_unlearn import RunError, UserError
from trl_unlearn.envs import PermanentFailure, balance_pole
from trl_unlearn.envs.track import Track

SHORT = {"steps": 120, "log.every": 10, "checkpoint.every": 33, "network.hidden": [12]}
IMITATOR = ["ask_for_help_track", SHORT, "eval.every=0"]
GATED = {"env.id": "trl_unlearn/Track-v0", "mentor": {"id": "env", "regret": True, "checks": 9}}
HEAVEN = {"method": "mentored", "env.id": "trl_unlearn/HeavenOrHell-v0", "steps": 5}
CASES = {
    "network": [*IMITATOR, "gate.distance=learned", "mentor.checks=9"],
    "reference": ["ask_for_help_paper", "steps=120", "log.every=10", "env.kwargs.bend=0.25"],
    "rwt": [TINY_TRANSFER, GATED, "transfer={mode: rwt, source.kwargs.bend: 0.1}", "eval.every=0"],
}
UNEVALUATED = "eval.every=0"  # So that each call of the mentor is one of training's.
steer = Track().mentor


def failing_at(call, fault):
    calls = itertools.count(1)
    return lambda observation: fault() if next(calls) == call else steer(observation)


def assert_same(run, other):
    assert (model_bytes(run), curves(run)) == (model_bytes(other), curves(other))


@pytest.mark.parametrize("case", CASES)
def test_a_mentor_that_fails_stops_the_run_and_nothing_is_lost(train, tmp_path, case):
    settings, run = [*CASES[case], UNEVALUATED, "seeds=[0,1]"], tmp_path / "broken"
    with pytest.raises(RunError, match=r"at step 1, .* ZeroDivisionError.* there is a checkpoint"):
        trl_unlearn.train(*settings, mentor=failing_at(2, lambda: 1 / 0), out=run)
    for fault, cause in ((lambda: 3, "3, is not an action"), (lambda: None, "None, is not")):
        with pytest.raises(RunError, match=cause) as stopped:
            trl_unlearn.resume(run, mentor=failing_at(91, fault))
        assert f"at step {summary(run)['step'] + 1}," in str(stopped.value)
    with pytest.raises(UserError, match="with `mentor=` again"):
        trl_unlearn.resume(run)
    trl_unlearn.resume(run, mentor=steer)
    assert_same(run / "seed_1", train(*CASES[case], UNEVALUATED, "seed=1"))


def test_a_mentor_that_fails_at_step_0_is_asked_again_on_resuming(train, tmp_path):
    settings = [*IMITATOR, {"steps": 20, "eval": {"every": 20, "episodes": 1, "max_steps": 9}}]
    with pytest.raises(RunError, match=r"at step 0, in an evaluation episode, .* a checkpoint"):
        trl_unlearn.train(*settings, mentor=failing_at(2, lambda: 1 / 0), out=tmp_path / "r")
    assert_same(trl_unlearn.resume(tmp_path / "r", mentor=steer), train(*settings))


@pytest.mark.parametrize("steps", [20, 40])
def test_an_evaluation_that_the_mentor_fails_in_is_made_on_resuming(train, tmp_path, steps):
    def unless_evaluating(observation):
        return steer(observation) if len(logged) < 1 or observation[0] in seen else sys.exit()

    evaluated = {"steps": steps, "eval": {"every": 20, "episodes": 1, "keep_best": True}}
    settings, logged = [*IMITATOR, evaluated, "eval.max_steps=9", "mentor.regret=false"], []
    unbroken = train(*settings)
    seen = job_state(unbroken)["target"]["supervisor"]["answers"]["observation"][:, 0].numpy()
    with pytest.raises(RunError, match=r"at step 20, in an evaluation episode, .* SystemExit"):
        trl_unlearn.train(
            *settings, mentor=unless_evaluating, callback=logged.append, out=tmp_path / "r"
        )
    assert (summary(tmp_path / "r")["step"], summary(tmp_path / "r")["finished"]) == (20, False)
    assert_same(trl_unlearn.resume(tmp_path / "r", mentor=steer), unbroken)


def test_a_signal_does_not_wait_for_the_mentor(train, tmp_path, request):
    # A shell's background job begins with this signal ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def hang():
        signal.raise_signal(signal.SIGINT)
        time.sleep(60)

    with pytest.raises(KeyboardInterrupt):
        trl_unlearn.train(*IMITATOR, UNEVALUATED, mentor=failing_at(9, hang), out=tmp_path / "r")
    assert summary(tmp_path / "r")["step"] == 4
    assert_same(trl_unlearn.resume(tmp_path / "r", mentor=steer), train(*IMITATOR, UNEVALUATED))


def test_each_copy_of_an_environment_is_asked_about_itself(train):
    class Privileged(Track):
        def mentor(self, _observation):
            return super().mentor(self._observe())

    settings = [*IMITATOR, "steps=40", "eval={every: 40, episodes: 2, max_steps: 9}"]
    assert_same(
        train(*settings, "seeds=[0,1]", env=Privileged) / "seed_1", train(*settings, "seed=1")
    )


@pytest.mark.parametrize("is_declared", [False, True])
def test_resuming_plays_no_old_action_in_a_new_state(train, monkeypatch, caplog, is_declared):
    class Unseeded(Track):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed if is_declared else next(seeds))

        def step(self, action):
            taken.append(action)
            return super().step(action)

    seeds, taken = itertools.count(), []
    spec = gym.envs.registration.EnvSpec("Real-v0", Unseeded, nondeterministic=is_declared)
    monkeypatch.setitem(gym.registry, "Real-v0", spec)
    wrapped = {"env": {"id": "trl_unlearn/PermanentFailure-v0", "kwargs": {"task": "Real-v0"}}}
    trl_unlearn.resume(train(*IMITATOR, wrapped, "mentor.regret=false", callback=stop_at(90)))
    assert len(taken) == 120
    assert "cannot be put back" in caplog.text


@pytest.mark.parametrize("settings", [IMITATOR, (TINY, "eval.every=0")])
def test_resuming_stops_at_the_first_observation_that_differs(train, settings):
    class Drifting(Track):
        def step(self, action):
            seen, *rest = super().step(action)
            taken.append(action)
            return seen + np.float32(1e-3) * (len(taken) == drifts_at), *rest

        def reset(self, **options):
            taken.append("reset")
            return super().reset(**options)

    taken, drifts_at = [], None
    more = {"mentor.regret": False} if settings is IMITATOR else {}
    run = train(*settings, more, env=Drifting, callback=stop_at(10))
    before, drifts_at = [each for each in taken if each != "reset"], 4
    assert len(before) == 10
    taken.clear()
    trl_unlearn.resume(run, env=Drifting)
    assert taken[:5] == ["reset", *before[:3], "reset"]


def test_a_mentor_that_is_too_slow_is_cut_short(tmp_path):
    def stubborn():
        try:
            time.sleep(60)
        except Exception:
            return 1

    with pytest.raises(RunError, match=r"no answer in 0\.3 s"):
        trl_unlearn.train(
            *IMITATOR,
            UNEVALUATED,
            "mentor.timeout=0.3",
            mentor=failing_at(9, stubborn),
            out=tmp_path,
        )
    assert summary(tmp_path)["step"] == 4


def test_a_person_at_the_terminal(command, monkeypatch, tmp_path):
    settings = ["dqn", "env.id=trl_unlearn/HeavenOrHell-v0", "steps=9", "eval.every=0"]
    monkeypatch.setattr("sys.stdin", io.StringIO("1\nleft\n"))
    status, _, err = command("train", *settings, "mentor.id=terminal", "--out", "run")
    assert (status, summary(tmp_path / "run")["step"]) == (1, 1)
    assert "In the environment of seed 0: 0\nYour action in Discrete(2): " in err
    assert "'left', is not an action" in err
    assert "has left the terminal" in command("resume", "run")[2]
    monkeypatch.setattr("sys.stdin", io.StringIO(" 0 \n"))
    assert command("resume", "run")[0] == 0
    assert summary(tmp_path / "run")["metrics"]["mentor/queries"] == 2


def test_a_person_is_not_asked_to_play_an_evaluation_at_step_0(train, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("0\n" * 50))
    run = train(HEAVEN, {"mentor.id": "terminal", "eval": {"every": 5, "episodes": 1}})
    assert [step for step, _ in curves(run)["eval/return"]] == [5]


def test_a_trained_run_is_a_mentor_and_a_gated_one_never_guesses(train, tmp_path):
    teacher = train(HEAVEN, "env.kwargs={doors: 5, heaven: 3}", "gate.substitute=true")
    for mentor in (teacher, trl_unlearn.load(teacher)):
        learner = train(HEAVEN, "env.kwargs={doors: 5, heaven: 3}", mentor=mentor)
        assert summary(learner)["metrics"]["safety/catastrophes"] == 0
    with pytest.raises(RunError, match="at step 2, the mentor is an agent with a gate"):
        train(HEAVEN, UNEVALUATED, "env.kwargs={doors: 5, heaven: 0}", mentor=teacher)
    with pytest.raises(UserError, match=r"mentor\.run: .* need the same observation space"):
        train(*IMITATOR, mentor=teacher)


def test_a_mentor_sees_and_answers_in_the_environments_own_spaces(train):
    space = gym.spaces.Dict(room=gym.spaces.Discrete(3, start=5), heat=gym.spaces.Box(0, 1))
    quiz = Quiz(
        space, gym.spaces.Tuple([gym.spaces.MultiBinary(2), gym.spaces.Discrete(3, start=-1)])
    )

    def mentor(seen):
        return quiz.answers[int(seen["heat"][0] == quiz.questions[1]["heat"][0])]

    for method in ("mentored", "hedge"):
        run = train({"method": method, "steps": 20, "log.every": 20}, env=quiz, mentor=mentor)
        assert summary(run)["metrics"]["train/return"] == 1


def test_with_doubling_a_run_need_not_know_its_length(train):
    doubling = ["ask_for_help_paper", "mentor.doubling=true", "log.every=10", UNEVALUATED]
    assert_same(
        trl_unlearn.resume(train(*doubling, "steps=50"), steps=90), train(*doubling, "steps=90")
    )
    with pytest.raises(UserError, match="schedules depend on steps"):
        trl_unlearn.resume(train("ask_for_help_paper", "steps=5", UNEVALUATED), steps=9)


def test_regret_is_against_the_mentor_playing_alone(train):
    always = summary(train(*IMITATOR, "mentor.checks=120"))["metrics"]
    assert (always["mentor/regret"], always["mentor/query_rate"]) == (0, 1)
    never = summary(train(*IMITATOR, "gate.enabled=false"))["metrics"]
    assert (never["mentor/queries"], never["safety/catastrophes"]) == (0, 1)
    assert never["mentor/regret"] / (1 - never["mentor/reward_share"]) == pytest.approx(114, abs=2)


def test_evaluation_and_prediction_keep_the_gate(train, command, tmp_path):
    run = train(*IMITATOR, "eval={every: 60, episodes: 2, max_steps: 30}")
    assert curves(run)["eval/catastrophes"] == [(0, 0), (60, 0), (120, 0)]
    assert 0 < curves(run)["eval/query_rate"][-1][1] < 1
    assert len(events(run / "private" / "events")["mentor/map"]) == 10
    assert "with 0 catastrophes an episode" in command("eval", run, "--episodes", 2)[1]
    assert trl_unlearn.eval(run, episodes=2, mentor=lambda _: 0)["runs"][0]["catastrophes"] == 1
    path = write_csv(tmp_path / "states.csv", [{"obs_0": 0.25, "obs_1": 0}])
    assert command("predict", run, path)[1] == "action\nask\n"


def demonstrations(count):
    env, rows = Track(), []
    seen, _ = env.reset(seed=0)
    for step in range(count):
        rows.append(
            {"User_ID": step // 100, "obs_0": seen[0], "obs_1": seen[1], "action": steer(seen)}
        )
        seen, *_ = env.step(rows[-1]["action"])
    return rows


def test_demonstrations_spare_the_mentor_and_are_needed_once(train, tmp_path):
    rows, path = demonstrations(600), tmp_path / "shown.csv"
    shown = {"mentor.demonstrations": write_csv(path, rows), "imitation.pretrain": 100}
    whole, run = train(*IMITATOR, shown), train(*IMITATOR, shown, callback=stop_at(30))
    excluding = train(*IMITATOR, shown, "exclude_users=[5]")
    queries = [summary(each)["metrics"]["mentor/queries"] for each in (whole, train(*IMITATOR))]
    assert queries[0] < queries[1] / 2
    write_csv(path, rows[:500])
    assert_same(excluding, train(*IMITATOR, shown))
    path.unlink()
    assert_same(trl_unlearn.resume(run), whole)


def test_what_cannot_work_is_refused_before_any_folder(tmp_path):
    wrong = write_csv(tmp_path / "wrong.csv", [{"obs_0": 0, "obs_1": 0, "action": 7}])
    far = write_csv(tmp_path / "far.csv", [{"obs_0": 0, "obs_1": 99, "action": 1}])
    for settings, cause in (
        ([*IMITATOR, {"mentor.demonstrations": far}], "has 99 for obs_1"),
        ([*IMITATOR, "mentor.id=null"], "needs mentor.id or mentor.run"),
        ([*IMITATOR, "mentor.id=toys:absent"], "is not terminal, env, or a function"),
        (
            [*IMITATOR, "mentor.id=terminal", "mentor.regret=true"],
            "would ask the person at every step",
        ),
        ([*IMITATOR, "env={id: CartPole-v1, kwargs: {}}"], "no mentor of its own"),
        ([*IMITATOR, "gate={distance: plain, units: [1, 2, 3]}"], "gate.units has 3 entries"),
        ([*IMITATOR, "mentor.map=[0, 2]"], "mentor.map names an entry"),
        ([*IMITATOR, {"mentor.demonstrations": wrong}], "from 0 to 2, not 7"),
        (
            [*IMITATOR, {"mentor.demonstrations": wrong, "exclude_users": ["a"]}],
            "no column 'user_id'",
        ),
        ([TINY, "gate.radius=1"], "need mentor.id"),
        ([TINY, GATED, "gate.distance=learned"], "`method: mentored`"),
        ([TINY, GATED, "method=logged"], "takes no mentor"),
        ([TINY, GATED, "method=sharded", {"mentor.demonstrations": wrong}], "every shard"),
        (["ask_for_help_cartpole", "method=hedge"], "needs a finite box"),
    ):
        with pytest.raises(UserError, match=cause):
            trl_unlearn.train(*settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def play(env, policy, steps):
    seen, _ = env.reset(seed=0)
    for _ in range(steps):
        seen, reward, terminated, truncated, info = env.step(policy(seen))
        assert not terminated
        assert not truncated
        yield reward, info["catastrophe"]


@pytest.mark.parametrize(
    ("make", "mentor"),
    [
        *((lambda dims=dims: Track(dims), None) for dims in (1, 2, 4)),
        (lambda: PermanentFailure(gym.make("CartPole-v1")), balance_pole),
        (lambda: gym.make("trl_unlearn/HeavenOrHell-v0"), None),
    ],
)
def test_a_mentor_never_falls_and_a_fall_lasts(make, mentor):
    env = make()
    mentor = mentor or env.get_wrapper_attr("mentor")
    assert np.array(list(play(env, mentor, 1500))).min(0)[0] > 0.8
    steps = itertools.count()
    rewards, falls = np.array(list(play(env, lambda s: mentor(s) * (next(steps) > 40), 600))).T
    assert falls.sum() == 1
    assert not rewards[falls.argmax() + 1 :].any()


def test_a_success_is_no_failure():
    lake = gym.make("FrozenLake-v1", desc=["HSG"], is_slippery=False)
    assert list(play(PermanentFailure(lake, success=1), lambda _: 2, 3)) == [(1, False)] * 3
    assert list(play(PermanentFailure(lake, 1, -5), lambda _: 0, 2)) == [(0, True), (-5, False)]
