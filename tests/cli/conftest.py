import sys

import pytest

from citynav.cli.main import main


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Runs `citynav` in this process and in a scratch folder; gives status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def run(line):
        monkeypatch.setattr(sys, "argv", ["citynav", *line.split()])
        try:
            status = main() or 0
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    return run
