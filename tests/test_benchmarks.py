import logging
import runpy

import pytest
from helpers import ROOT

FOLDER = ROOT / "benchmarks"


@pytest.mark.parametrize("script", sorted(path.name for path in FOLDER.glob("*.py")))
def test_a_benchmark_imports_with_the_dev_extra_alone(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(FOLDER)
    try:
        runpy.run_path(str(FOLDER / script))
    finally:
        logging.disable(logging.NOTSET)  # Some scripts silence warnings as they are imported.
    assert capsys.readouterr().out == ""
