"""The per-user disk cache of object code. Whatever goes wrong with it only costs a compilation."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import json
import os
from pathlib import Path
from typing import NamedTuple

import llvmlite

from cospan.backends.llvm.runtime.target import host_target, named_target
from cospan.support.files import write_atomically

MAX_BYTES = 256 << 20
MAX_ENTRIES = 1024
_SUFFIX = ".cospan-code"
_DIGEST_BYTES = hashlib.sha256().digest_size


class ObjectCode(NamedTuple):
    """Object files, the symbols that they export, and the names of the shared libraries that they call."""

    objects: tuple[bytes, ...]
    exports: tuple[str, ...]
    imports: tuple[str, ...]


def cache_folder() -> Path | None:
    """Where entries are kept: COSPAN_CACHE if it is set, and nowhere if it is `off`."""
    setting = os.environ.get("COSPAN_CACHE")
    if setting == "off":
        return None
    import platformdirs

    try:
        return Path(setting).expanduser() if setting else platformdirs.user_cache_path("cospan") / "code"
    except RuntimeError:  # There is no such user, or no home folder.
        return None


@functools.cache
def _compiler_stamp() -> str:
    """Changes with any of the compiler's sources, which a version number does not while they are edited."""
    package = Path(__file__).parents[1]
    stamps = []
    for folder, subfolders, names in os.walk(package):
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith(".py"):
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(os.path.join(folder, name))
                    stamps.append((name, status.st_size, status.st_mtime_ns))
    return hashlib.sha256(repr((llvmlite.__version__, str(package), stamps)).encode()).hexdigest()


def cache_key(*parts: str | bytes) -> str:
    """A name for the code that this compiler makes of `parts` on this CPU."""
    digest = hashlib.sha256()
    for part in (_compiler_stamp(), repr(named_target("host")), host_target().name, *parts):
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()


def _seal(key: str, body: bytes) -> bytes:
    return hashlib.sha256(key.encode() + body).digest()


def read_entry(key: str) -> ObjectCode | None:
    """The code stored under `key`, or None if it is missing, damaged or another user's."""
    folder = cache_folder()
    if folder is None:
        return None
    path = folder / (key + _SUFFIX)
    try:
        with path.open("rb") as file:
            if hasattr(os, "geteuid") and os.fstat(file.fileno()).st_uid != os.geteuid():
                return None
            seal, body = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if seal != _seal(key, body):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # The entries used longest ago are dropped first.
    header, _, data = body.partition(b"\n")
    exports, imports, sizes = json.loads(header)
    bounds = itertools.pairwise([0, *itertools.accumulate(sizes)])
    return ObjectCode(tuple(data[start:stop] for start, stop in bounds), tuple(exports), tuple(imports))


def write_entry(key: str, code: ObjectCode) -> None:
    """Stores `code`, if the folder can be written."""
    folder = cache_folder()
    header = json.dumps([code.exports, code.imports, [len(data) for data in code.objects]])
    body = b"".join([header.encode(), b"\n", *code.objects])
    if folder is None or len(body) > MAX_BYTES // 4:
        return
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_atomically(folder / (key + _SUFFIX), _seal(key, body) + body)
        _trim(folder)


def _trim(folder: Path) -> None:
    """Drops the least recently used entries, down to three quarters of each limit, once one is passed."""
    entries = []
    for entry in os.scandir(folder):
        if entry.name.endswith(_SUFFIX):
            with contextlib.suppress(FileNotFoundError):  # Another process may be trimming too.
                status = entry.stat()
                entries.append((status.st_mtime_ns, status.st_size, entry.path))
    total = sum(size for _, size, _ in entries)
    if total <= MAX_BYTES and len(entries) <= MAX_ENTRIES:
        return
    entries.sort(reverse=True)
    while total > MAX_BYTES * 3 // 4 or len(entries) > MAX_ENTRIES * 3 // 4:
        _, size, path = entries.pop()
        Path(path).unlink(missing_ok=True)
        total -= size
