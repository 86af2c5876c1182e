"""A party's config file as people save and mistype it."""

import re

import pytest

import cospan as cs
from cospan.dialects.secure.running.config import read_config
from cospan.mpc.trial import write_config, write_identity
from tests.dialects.secure.cases import protected


@pytest.fixture
def config(tmp_path):
    assert write_config(tmp_path, protected(cs.add)) == ["alice/input-0.npy", "bob/input-1.npy"]
    return tmp_path / "config.toml"


def test_windows_line_ends_and_a_byte_order_mark(config):
    clean = read_config(config)
    for file in (config, config.parent / "bob.crt", config.parent / "alice/private.key"):
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert read_config(config) == clean and clean.member("bob").inputs == {
        1: config.parent / "bob/input-1.npy"
    }
    assert clean.network("alice").others == ["bob", "carol"]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("\ntimeout", "\ntimeot", "timeot is not a setting; did you mean 'timeout'"),
        ("\ntimeout = 60", "\ntimeout = nan", "timeout must be a number of seconds"),
        ('program = "program.cospan"', "", "program is missing"),
        (r"127.0.0.1:\d+", "127.0.0.1", "parties.alice.address must be a host and a port"),
        ("inputs.0", "inputs.x", "parties.alice.inputs.x must be the position of an input"),
        (r"\[parties.bob\]", "[parties.bob", "is not TOML in UTF-8: .*line"),
        (r"parties.alice\]", "parties.alicia]", "has no party 'alice'"),
        ("bob.crt", "carol.crt", "two parties the same certificate"),
        ("bob.crt", "program.cospan", "is not a certificate"),
        ("alice/private.key", "bob/private.key", "is not the key of this party's certificate"),
    ],
)
def test_mistakes_are_named(config, old, new, cause):
    config.write_text(re.sub(old, new, config.read_text()))
    with pytest.raises(cs.FormatError, match=cause):
        cs.mpc.run_party(config, "alice")


def test_a_program_file_with_parameters_is_refused(config):
    cs.save(protected(cs.add), config.parent / "program.cospan", params={"weight": [1.0]})
    with pytest.raises(cs.FormatError, match="every party reads it"):
        cs.mpc.run_party(config, "alice")


def test_a_key_is_private_and_never_replaced(config):
    key = config.parent / "alice/private.key"
    assert key.stat().st_mode & 0o077 == 0
    with pytest.raises(cs.CospanError, match="exists already"):
        write_identity("alice", key, config.parent / "alice.crt")
