import io
import runpy
import sys

import pytest

from tests.support.manual import ROOT, readers_folder  # noqa: F401

# Those in subfolders need packages that are no dependency, such as Ray.
EXAMPLES = sorted(path.name for path in ROOT.glob("examples/*.py"))


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hello\nGo on\n"))
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    assert capsys.readouterr().out
