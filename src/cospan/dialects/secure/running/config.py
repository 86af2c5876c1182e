"""The file that tells each party the program, where the others are, and where its own files lie."""

from __future__ import annotations

import os
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cospan.dialects.secure.running.certificates import read_certificate, read_key
from cospan.dialects.secure.running.network import Network, Peer
from cospan.support.errors import CheckError, FormatError, suggestion
from cospan.types.placements import Host

DEFAULT_TIMEOUT = 60
LONGEST_TIMEOUT = 7 * 24 * 3600
MAX_BYTES = 1 << 20

_ADDRESS = re.compile(r"(?:[A-Za-z0-9][A-Za-z0-9._-]*|\[[0-9A-Fa-f:.]+\]):([0-9]{1,5})")


@dataclass(frozen=True)
class Member:
    """One party's entry. Only that party opens the files other than the certificate."""

    address: str
    certificate: Path
    key: Path | None
    inputs: dict[int, Path]
    params: Path | None
    output: Path | None


@dataclass(frozen=True)
class Config:
    path: Path
    program: Path
    timeout: float
    connect_timeout: float
    members: dict[str, Member]

    def member(self, name: str) -> Member:
        if name not in self.members:
            raise FormatError(f"{self.path} has no party {name!r}: it has {', '.join(self.members)}")
        return self.members[name]

    def network(self, name: str) -> Network:
        key = self.member(name).key
        if key is None:
            raise FormatError(f"{self.path} gives no key for {name}")
        peers = {
            party: Peer(
                member.address, read_certificate(member.certificate.read_bytes(), str(member.certificate))
            )
            for party, member in self.members.items()
        }
        if len({peer.certificate for peer in peers.values()}) < len(peers):
            raise FormatError(f"{self.path} gives two parties the same certificate")
        private = read_key(key.read_bytes(), peers[name].certificate, str(key))
        return Network(name, private, peers, self.timeout, self.connect_timeout)


class _Table:
    """One table of the file, whose entries are read by their kind."""

    def __init__(
        self, file: Path, prefix: str, entries: Mapping[str, Any], known: tuple[str, ...] = ()
    ) -> None:
        self.file, self.prefix, self.entries = file, prefix, entries
        for name in entries if known else ():
            if name not in known:
                raise self.refusal(name, f"is not a setting{suggestion(name, known)}")

    def refusal(self, name: str, cause: str) -> FormatError:
        return FormatError(f"{self.file}: {self.prefix}{name} {cause}")

    def text(self, name: str) -> str:
        value = self.entries.get(name)
        if not isinstance(value, str) or not value or "\0" in value:
            raise self.refusal(name, "is missing" if value is None else "must be text in quotes")
        return value

    def path(self, name: str) -> Path:
        return self.file.parent / self.text(name)

    def optional_path(self, name: str) -> Path | None:
        return self.path(name) if name in self.entries else None

    def seconds(self, name: str, default: float) -> float:
        value = self.entries.get(name, default)
        if type(value) not in (int, float) or not 0 < value <= LONGEST_TIMEOUT:
            raise self.refusal(name, f"must be a number of seconds above 0, and at most {LONGEST_TIMEOUT:,}")
        return float(value)

    def table(self, name: str, known: tuple[str, ...] = ()) -> _Table:
        entries = self.entries.get(name, {})
        if not isinstance(entries, dict):
            raise self.refusal(name, "must be a table")
        return _Table(self.file, f"{self.prefix}{name}.", entries, known)


def _member(parties: _Table, name: str) -> Member:
    try:
        Host(name)
    except CheckError:
        raise parties.refusal(name, "is not a name of letters, digits, _ and -") from None
    entry = parties.table(name, ("address", "certificate", "key", "inputs", "params", "output"))
    address, inputs = _ADDRESS.fullmatch(entry.text("address")), entry.table("inputs")
    if address is None or not 0 < int(address[1]) < 2**16:
        raise entry.refusal("address", 'must be a host and a port, as in "127.0.0.1:7001"')
    for position in inputs.entries:
        if not re.fullmatch(r"0|[1-9][0-9]{0,8}", position):
            raise inputs.refusal(position, 'must be the position of an input, as in inputs = { 0 = "x.npy" }')
    files = {int(position): inputs.path(position) for position in inputs.entries}
    key, params, output = map(entry.optional_path, ("key", "params", "output"))
    return Member(address[0], entry.path("certificate"), key, files, params, output)


def read_config(path: str | os.PathLike[str]) -> Config:
    """Paths in the file are relative to its folder."""
    file = Path(path)
    with file.open("rb") as stream:
        data = stream.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise FormatError(f"{file} is not a config: it has more than {MAX_BYTES:,} bytes")
    try:
        entries = tomllib.loads(data.decode("utf-8-sig"))
    except (UnicodeDecodeError, tomllib.TOMLDecodeError, RecursionError) as error:
        raise FormatError(f"{file} is not TOML in UTF-8: {error}") from None
    top = _Table(file, "", entries, ("program", "timeout", "connect_timeout", "parties"))
    parties = top.table("parties")
    members = {name: _member(parties, name) for name in parties.entries}
    if len(members) < 2:
        raise top.refusal("parties", "needs at least two tables, such as [parties.alice]")
    timeouts = (top.seconds(name, DEFAULT_TIMEOUT) for name in ("timeout", "connect_timeout"))
    return Config(file, top.path("program"), next(timeouts), next(timeouts), members)
