"""Replacing a file keeps who may read it, and leaves nothing behind."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import cospan as cs
from cospan.support.files import replacing, write_atomically

pytestmark = pytest.mark.emulated

posix = pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")


@pytest.fixture
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


@posix
@pytest.mark.parametrize("name", ["m.safetensors", "m.cospan", "m.svg"])
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666])
def test_a_new_file_has_the_usual_mode_and_a_replaced_one_keeps_its_own(tmp_path, usual_umask, name, mode):
    path = tmp_path / name
    save = cs.tanh.draw if name.endswith(".svg") else lambda path: cs.save(cs.tanh, path)
    save(path)
    assert path.stat().st_mode & 0o777 == 0o644
    path.chmod(mode)
    save(path)
    assert path.stat().st_mode & 0o777 == mode


@posix
def test_others_cannot_read_a_file_while_it_is_written(tmp_path, usual_umask):
    with replacing(tmp_path / "secret") as temporary:
        temporary.write_bytes(b"1")
        assert temporary.parent.stat().st_mode & 0o077 == 0


def test_the_next_save_clears_what_a_killed_one_left(tmp_path):
    script = (
        "import os; from cospan.support.files import replacing\n"
        "with replacing('a') as new: new.write_text('half'); new.with_name('.tmp1').touch(); os._exit(0)"
    )
    (tmp_path / "a").write_text("old")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert len(os.listdir(tmp_path)) == 2 and (tmp_path / "a").read_text() == "old"
    write_atomically(tmp_path / "b", b"new")
    assert sorted(os.listdir(tmp_path)) == ["a", "b"]


def test_saves_side_by_side_leave_each_other_alone(tmp_path):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda k: write_atomically(tmp_path / str(k), b"x" * k), range(200)))
    assert {path.name: path.stat().st_size for path in tmp_path.iterdir()} == {str(k): k for k in range(200)}


def test_a_reader_that_soon_leaves_does_not_stop_a_save(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("old")
    with (tmp_path / "a").open() as reader:
        monkeypatch.setattr("time.sleep", lambda _: reader.close())
        write_atomically(tmp_path / "a", b"new")
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "new"


def test_a_failed_save_keeps_the_old_file(tmp_path):
    (tmp_path / "a").write_text("old")
    with pytest.raises(KeyboardInterrupt), replacing(tmp_path / "a") as temporary:
        temporary.write_text("half")
        raise KeyboardInterrupt
    assert os.listdir(tmp_path) == ["a"] and (tmp_path / "a").read_text() == "old"
