import os
import pty
import select
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from citynav.cli.main import citynav


def play(arguments, script):
    """In a real terminal: wait for each text, then press its keys. Gives the last screen."""
    ours, theirs = pty.openpty()
    with (
        os.fdopen(theirs, "w", encoding="utf-8") as terminal,
        pytest.MonkeyPatch.context() as patch,
        ThreadPoolExecutor() as other_thread,
    ):
        patch.setattr(sys, "stdin", terminal)
        patch.setattr(sys, "stdout", terminal)
        words = ["play", *map(str, arguments)]
        playing = other_thread.submit(citynav.main, words, standalone_mode=False)
        try:
            for text, keys in script:
                screen = b""
                while not (text.encode() in screen and screen.endswith(b"quit\r\n")):
                    assert select.select([ours], [], [], 60)[0], screen
                    screen += os.read(ours, 1 << 16)
                os.write(ours, keys.encode())
            playing.result(30)
        finally:
            os.close(ours)  # which also ends a game that is still waiting for a key
    return screen.decode()


@pytest.fixture
def board(tmp_path):
    path = tmp_path / "board.yaml"
    path.write_text(
        "preset: gridworld\ngridworld: {width: 2, height: 2, obstacles: [],"
        " start_method: left_top, goal_method: right_bottom}"
    )
    return path


def test_keys_and_arrows_cross_a_board(board):
    screen = play(["--config", board], [("step 0", "\x1b[1;2C"), ("step 1", "s"), ("step 2", "q")])
    assert "|# A |" in screen and "reward 0.8  arrived!" in screen


def test_a_city_is_drawn_in_the_terminal(town):
    screen = play(["--city", town.path], [("step 0", "D"), ("step 1", "q")])
    assert screen.count("▀") > 100 and " m away" in screen
