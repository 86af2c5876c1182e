"""What long work shows where there is no terminal."""

import sys

from cospan.support.progress import progress_bar


def test_a_notebook_gets_one_line_that_is_wiped(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with progress_bar("Quantising", 1200, delay=0) as bar:
        bar.advance()
    _, first, *_, last, _ = capsys.readouterr().err.split("\r")
    assert (first, last) == ("Quantising  0 of 1,200", " " * len(first))


def test_short_work_shows_nothing(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with progress_bar("Quantising", 1200, delay=60) as bar:
        bar.advance()
    assert capsys.readouterr() == ("", "")
