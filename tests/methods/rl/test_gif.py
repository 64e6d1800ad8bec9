import json
import os
import sys

import gymnasium as gym
import numpy as np
import pytest
from helpers import TESTS, TINY
from PIL import Image, ImageSequence
from toys import Counter

import trl_unlearn
from trl_unlearn import RunError, UserError
from trl_unlearn.envs.tabular import river_swim

BRIEF = {"steps": 20, "eval.every": 0}


class Lamp(Counter):
    """Its picture is as bright as its count, and is always the same array."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, length=4, fails_at=None):
        super().__init__(length)
        self.fails_at, self.picture = fails_at, np.zeros((6, 8, 3), np.uint8)

    def render(self):
        assert self.render_mode == "rgb_array"
        self.picture[:] = 40 * self.count[0]
        return None if self.count[0] == self.fails_at else self.picture


def frames(path):
    with Image.open(path) as image:
        return [np.array(each.convert("RGB")) for each in ImageSequence.Iterator(image)]


@pytest.fixture(scope="module")
def lamp(tmp_path_factory):
    out = tmp_path_factory.mktemp("lamp") / "run"
    return trl_unlearn.train("dqn", TINY, BRIEF, "seeds=[0,1]", env=Lamp(), out=out)


def test_one_episode_is_recorded_and_the_scores_stay(lamp, tmp_path):
    gif = tmp_path / "new" / "lamp.gif"
    result = trl_unlearn.eval(lamp, episodes=12, env=Lamp(), gif=gif)
    assert [each[0, 0, 0] for each in frames(gif)] == [0, 40, 80, 120, 160]
    assert result == trl_unlearn.eval(lamp, episodes=12, env=Lamp()) | {"gif": str(gif)}


def test_a_long_episode_is_cut(lamp, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("trl_unlearn.rollout.video.MAX_STEPS", 2)
    result = trl_unlearn.eval(lamp, episodes=1, env=Lamp, gif=tmp_path / "a.gif")
    assert (len(frames(tmp_path / "a.gif")), result["return"]) == (3, 4)
    assert "first 2 steps" in caplog.text


def test_refusals_come_before_any_step_and_leave_the_old_file(lamp, tmp_path, monkeypatch):
    (gif := tmp_path / "a.gif").write_bytes(b"old")
    with pytest.raises(RunError, match="fails to render"):
        trl_unlearn.eval(lamp, env=Lamp(fails_at=2), gif=gif)
    monkeypatch.delattr(Counter, "step")
    for env, path, message in [
        (Counter, gif, "Counter has no 'rgb_array'"),
        (Lamp(fails_at=0), gif, r"not uint8 \[height, width, 3\]"),
        (Lamp, lamp / "config.yaml", r"ends in \.gif"),
        (Lamp, gif / "inside.gif", "not a folder"),
    ]:
        with pytest.raises(UserError, match=message):
            trl_unlearn.eval(lamp, env=env, gif=path)
    with pytest.raises(UserError, match="plays no episodes"):
        trl_unlearn.eval(TESTS / "stored_runs" / "format_1_reward_sparse", gif=gif)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_cartpole_from_the_command_line(command, train, monkeypatch):
    run = train("dqn_cartpole", TINY, BRIEF)
    status, out, _ = command("eval", run, "--episodes", 1, "--gif", "pole.gif", "--json")
    assert status == 0
    pictures = frames(json.loads(out)["gif"])
    assert 3 < len(pictures) <= json.loads(out)["return"] + 1
    assert pictures[0].shape == (320, 480, 3)

    monkeypatch.setitem(sys.modules, "pygame", None)
    status, _, error = command("eval", run, "--gif", "pole.gif")
    assert status == 2
    assert 'pip install "gymnasium[classic-control]"' in error


@pytest.mark.parametrize(
    ("task", "kwargs"),
    [
        *(("RandomRewardGrid", {"dims": dims, "size": 4}) for dims in (1, 2, 4)),
        *(("Track", {"dims": dims}) for dims in (1, 3)),
        ("HeavenOrHell", {}),
        ("TwoHills", {}),
        ("RiverSwim", {"states": 30}),
    ],
)
def test_built_in_tasks_draw_themselves_and_play_as_before(task, kwargs):
    drawn, plain = (
        gym.make(f"trl_unlearn/{task}-v0", render_mode=mode, **kwargs)
        for mode in ("rgb_array", None)
    )
    np.testing.assert_equal(drawn.reset(seed=1), plain.reset(seed=1))
    pictures = [drawn.render()]
    for action in (0, 0, 1, 1, 1):
        np.testing.assert_equal(drawn.step(action), plain.step(action))
        pictures.append(drawn.render())
    assert {(each.dtype.name, each.shape[2]) for each in pictures} == {("uint8", 3)}
    assert len({each[:-30].tobytes() for each in pictures}) > 1  # Without the caption.
    assert plain.unwrapped.render() is None


def test_a_gated_agent_is_recorded_with_its_mentor_after_both_have_moved(tmp_path):
    track = {"env.id": "trl_unlearn/Track-v0", "eval.max_steps": 6}
    teacher = trl_unlearn.train("dqn", TINY, BRIEF, track, out=tmp_path / "old" / "teacher")
    trl_unlearn.train("dqn", TINY, BRIEF, track, mentor=teacher, out=tmp_path / "old" / "learner")
    (tmp_path / "old").rename(tmp_path / "new")
    result = trl_unlearn.eval(tmp_path / "new" / "learner", episodes=1, gif=tmp_path / "a.gif")
    assert "query_rate" in result["runs"][0]
    assert len(frames(result["gif"])) == 7


def test_an_unknown_mode_is_refused():
    with pytest.raises(ValueError, match="render_mode"):
        river_swim(render_mode="human")


class OpenGlLamp(Lamp):
    """Like a MuJoCo task without a display, it renders only if its first frame finds EGL named."""

    mujoco_renderer = None

    def render(self):
        self.mujoco_renderer = self.mujoco_renderer or os.environ.get("MUJOCO_GL")
        if self.mujoco_renderer != "egl":
            raise RuntimeError("no context")
        return super().render()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems always have a display")
def test_mujoco_without_a_display_takes_egl_or_says_what_it_needs(lamp, tmp_path, monkeypatch):
    for name in ("DISPLAY", "WAYLAND_DISPLAY", "MUJOCO_GL"):
        monkeypatch.delenv(name, raising=False)
    trl_unlearn.eval(lamp, episodes=1, env=OpenGlLamp, gif=tmp_path / "a.gif")
    assert len(frames(tmp_path / "a.gif")) == 5
    assert "MUJOCO_GL" not in os.environ

    monkeypatch.setenv("MUJOCO_GL", "osmesa")
    with pytest.raises(UserError, match=r"MUJOCO_GL=egl.*RuntimeError: no context"):
        trl_unlearn.eval(lamp, episodes=1, env=OpenGlLamp, gif=tmp_path / "b.gif")
