"""The disk cache gives back what was stored, or nothing."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from cospan.backends.llvm.runtime import cache
from cospan.backends.llvm.runtime.cache import ObjectCode, cache_key, read_entry, write_entry
from cospan.backends.llvm.runtime.target import named_target

pytestmark = pytest.mark.emulated

CODE = ObjectCode((b"\x7fELF\n", bytes(range(256))), ("main",), ("pool/host",))


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COSPAN_CACHE", str(tmp_path / "code"))
    return tmp_path / "code"


def test_an_entry_comes_back():
    key = cache_key("program")
    assert read_entry(key) is None
    write_entry(key, CODE)
    assert read_entry(key) == CODE


def test_a_folder_that_cannot_be_resolved_is_ignored(monkeypatch):
    monkeypatch.setenv("COSPAN_CACHE", "~no-such-user/code")
    monkeypatch.delenv("USERPROFILE", raising=False)
    monkeypatch.delenv("HOMEPATH", raising=False)
    write_entry("a", CODE)
    assert read_entry("a") is None


def test_keys_tell_programs_and_targets_apart(monkeypatch):
    monkeypatch.setenv("COSPAN_TARGET", "host")
    key = cache_key("ab", "c")
    assert key == cache_key("ab", b"c") != cache_key("a", "bc")
    if named_target("host").is_x86:
        monkeypatch.setenv("COSPAN_TARGET", "sse2")
        assert cache_key("ab", "c") != key


def test_a_damaged_or_misplaced_entry_is_a_miss(folder):
    write_entry("a", CODE)
    (path,) = folder.iterdir()
    good = path.read_bytes()
    path.with_stem("b").write_bytes(good)
    assert read_entry("b") is None
    for bad in (b"", good[:20], good[:-1], good[:-1] + b"x", good + b"x"):
        path.write_bytes(bad)
        assert read_entry("a") is None
    write_entry("a", CODE)
    assert read_entry("a") == CODE


def test_a_folder_that_cannot_be_written_does_no_harm(folder):
    folder.write_text("a file is in the way")
    write_entry("a", CODE)
    assert read_entry("a") is None


def test_the_cache_can_be_turned_off(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COSPAN_CACHE", "off")
    write_entry("a", CODE)
    assert read_entry("a") is None
    assert not list(tmp_path.iterdir())


def test_only_its_own_least_recently_used_entries_are_dropped(folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 3000)
    write_entry("kept", CODE)
    (folder / "notes.txt").write_text("not ours")
    for number in range(30):
        write_entry(str(number), CODE)
        for path in folder.glob(f"{number}.*"):
            os.utime(path, (number, number))
        assert read_entry("kept") is not None
    assert sum(path.stat().st_size for path in folder.glob("*.cospan-code")) <= 3000
    assert read_entry("0") is None
    assert (folder / "notes.txt").exists()


def test_racing_writers_leave_a_whole_entry():
    def race(_):
        write_entry("a", CODE)
        return read_entry("a")

    with ThreadPoolExecutor(4) as executor:
        found = set(executor.map(race, range(40)))
    # Windows cannot open a file in the moment that it is replaced, which is a miss.
    assert found - ({None} if os.name == "nt" else set()) == {CODE}
