"""Ctrl-C while Python is still importing."""

import subprocess
import sys

import pytest

INTERRUPTED_IMPORT = """
import signal, sys, _citynav_start

class Finder:
    def find_spec(self, name, *_):
        if name == module:
            try:
                signal.raise_signal(signal.SIGINT)
            except KeyboardInterrupt:
                raise ImportError("which is what a compiled module makes of it") from None

module = sys.argv.pop(1)
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Finder())
_citynav_start.main()
"""


@pytest.mark.parametrize("module", ["gymnasium", "click", "torch"])
def test_it_gets_one_line(module, tmp_path):
    command = [sys.executable, "-c", INTERRUPTED_IMPORT, module, "train", "--out", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stderr.strip()) == (130, "citynav: interrupted")
