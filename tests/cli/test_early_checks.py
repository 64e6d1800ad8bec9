"""A mistake on the command line is reported before torch is imported."""

import json

from helpers import ROOT, run_python

STORED = ROOT / "tests" / "stored_runs"
AGENT, REWARD = STORED / "format_2_kernel", STORED / "format_2_reward"
SCRIPT = """
import contextlib, io, json, sys
from trl_unlearn import cli

for arguments in json.loads(sys.argv[1]):
    sys.argv, said = ["trl-unlearn", *arguments], io.StringIO()
    try:
        with contextlib.redirect_stderr(said):
            cli.main()
    except SystemExit as stop:
        print(json.dumps([stop.code, "torch" in sys.modules, said.getvalue()]))
"""
COMMANDS = ("eval", "resume", "export", "audit", "forget", "compare")
MISTAKES = [
    *(([name, "nowhere"], "not a run folder") for name in COMMANDS),
    (["eval", AGENT, "--episodes", "0"], "eval.episodes"),
    (["eval", AGENT, "--device", "gpu"], "device: should be"),
    (["eval", AGENT, "--gif", "a.png"], "ends in .gif"),
    (["eval", AGENT, "--data", "a.csv"], "cannot read a.csv"),
    (["eval", AGENT, "--data", "a.csv", "--gif", "a.gif"], "plays no episodes"),
    (["eval", REWARD, "--gif", "a.gif"], "plays no episodes"),
    (["eval", REWARD, "--data", "a.csv"], "cannot read a.csv"),
    (["eval", "untrained"], "no model yet"),
    (["predict", REWARD, "a.csv"], "cannot read a.csv"),
    (["add", AGENT, "a.csv"], "cannot read a.csv"),
    (["export", AGENT, "--format", "pickle"], "the format should be"),
    (["resume", AGENT, "--device", "gpu"], "device: should be"),
    (["train", "dqn", "stepz=1"], "did you mean 'steps'"),
    (["sweep", "dqm"], "did you mean 'dqn'"),
    (["sweep", "dqn", "steps"], "key=value"),
]


def test_a_mistake_is_reported_without_torch(tmp_path):
    (tmp_path / "untrained").mkdir()
    (tmp_path / "untrained" / "config.yaml").write_text("steps: 10")
    lines = json.dumps([arguments for arguments, _ in MISTAKES], default=str)
    result = run_python("-c", SCRIPT, lines, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    for (arguments, cause), line in zip(MISTAKES, result.stdout.splitlines(), strict=True):
        status, has_torch, said = json.loads(line)
        assert (status, has_torch, cause in said) == (2, False, True), (arguments, said)
