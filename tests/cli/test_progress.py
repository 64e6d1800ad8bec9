"""A redirected log gets lines in place of the bar."""

from types import SimpleNamespace

import pytest

from trl_unlearn.training import progress


@pytest.fixture
def logged(monkeypatch, capsys):
    """The lines from 1,000 steps, on a clock that gives each step `seconds`."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
        monkeypatch.delenv(name, raising=False)

    def run(seconds, shown=True):
        step = 0
        monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: step * seconds))
        with progress.progress_bar("DQN", 0, 1000, shown) as show:
            for step in range(1, 1001):
                show(step, {"eval/return": 7.5} if step == 1 else None)
            return capsys.readouterr().err.splitlines()

    return run


def test_a_line_has_the_step_the_time_left_and_the_figures(logged):
    assert logged(0.1)[0] == "DQN 100/1000 (10%)  0:01:30 left  eval 7.5"


@pytest.mark.parametrize(("seconds", "lines"), [(0.001, 0), (0.1, 9), (1, 33)])
def test_lines_come_now_and_then(logged, seconds, lines):
    assert len(logged(seconds)) == lines


def test_quiet_has_no_lines(logged):
    assert logged(1, shown=False) == []
