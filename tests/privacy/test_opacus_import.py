import logging
import runpy
import sys

from trl_unlearn.privacy import from_opacus


def test_importing_opacus_leaves_the_users_logging_alone(monkeypatch):
    for name in [name for name in sys.modules if name.partition(".")[0] == "opacus"]:
        monkeypatch.delitem(sys.modules, name)
    with monkeypatch.context() as patch:  # Ended before pytest takes its own handlers off.
        patch.setattr(logging.root, "handlers", [])
        runpy.run_path(from_opacus.__file__)
        assert logging.root.handlers == []
