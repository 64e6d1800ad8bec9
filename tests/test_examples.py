import re

from helpers import ROOT, curves, run_python


def test_the_demo_trains_three_methods_and_says_where_the_curves_are(tmp_path):
    result = run_python(ROOT / "examples" / "demo.py", "steps=80", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    folder = tmp_path / re.search(r"tensorboard --logdir (\S+)", result.stdout)[1]
    for name in ("rwt", "target_only", "pooled"):
        scores = [curves(seed)["eval/optimality"][-1][1] for seed in (folder / name).glob("seed_*")]
        assert re.search(rf"^{name} .* {sum(scores) / 3:.2f}$", result.stdout, re.MULTILINE)


def test_the_thermostat_settles_where_the_target_likes_it(tmp_path):
    result = run_python(ROOT / "examples" / "own_task.py", cwd=tmp_path)
    assert "actions by level: [1, 1, 1, 1, 1, 1, 1, 0, -1, -1]" in result.stdout, result.stderr
