import re
import runpy

import pytest
import torch
from helpers import ROOT, curves, run_python

from trl_unlearn.envs import RandomRewardGrid


def test_the_demo_trains_forgets_and_says_where_the_curves_are(tmp_path):
    source = (ROOT / "examples" / "demo.py").read_text().replace("= 2_000, 50", "= 100, 20")
    (tmp_path / "demo.py").write_text(source)
    result = run_python(tmp_path / "demo.py", "steps=2", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    folder = tmp_path / re.search(r"tensorboard --logdir (\S+)", result.stdout)[1]
    assert curves(folder / "aligned")["gap_after/input_2"][-1][1] < 0.01
    assert "The deletion is exact" in result.stdout


@pytest.mark.slow
def test_the_thermostat_settles_where_the_target_likes_it(tmp_path):
    result = run_python(ROOT / "examples" / "own_task.py", cwd=tmp_path)
    assert "actions by level: [1, 1, 1, 1, 1, 1, 1, 0, -1, -1]" in result.stdout, result.stderr


@pytest.mark.parametrize("name", ["rwt_loop", "rwt_torchrl"])
def test_rwt_in_ones_own_loop_soon_beats_random_play(name, monkeypatch, capsys):
    def final_return(*options):
        monkeypatch.setattr("sys.argv", [name, *options])
        with torch.random.fork_rng():
            runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
        return float(re.search(r"episode \d+: return (\S+)", capsys.readouterr().out)[1])

    assert final_return("--episodes=16") > RandomRewardGrid().random_value() + 0.3
    assert 0 < final_return("--episodes=1", "--no-source") < RandomRewardGrid().optimal_value()
