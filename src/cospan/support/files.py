"""Writing files so that a reader sees the old content or the new, never a part."""

import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_STAGING, _LOCK = ".cospan-saving-", "lock"


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int | None = None) -> Iterator[Path]:
    """Yields a temporary path, which takes the place of `path` if the block ends without an error.

    The file has `mode` if given, else the permissions of the one that it replaces, else the usual ones.
    """
    target = Path(os.path.realpath(path))
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {target.parent}")
    _clear_abandoned(target.parent)
    with _staging(target.parent) as folder:
        temporary = folder / f"new{target.suffix}"
        yield temporary
        if target.exists():
            with temporary.open("r+b") as file:
                os.fsync(file.fileno())  # Or a power cut could lose both the old content and the new.
            _copy_permissions(target, temporary)
        else:  # Some libraries make files that only their owner can read.
            shutil.copymode(folder / _LOCK, temporary)
        if mode is not None:
            temporary.chmod(mode)
        _replace(temporary, target)


def write_atomically(path: str | os.PathLike[str], data: bytes, mode: int | None = None) -> None:
    with replacing(path, mode) as temporary:
        temporary.write_bytes(data)


def _replace(new: Path, old: Path) -> None:
    """Windows refuses while anyone has the file open, as a virus scanner does for a moment after a save."""
    for pause in (0.01, 0.03, 0.1, 0.3, 1) if sys.platform == "win32" else ():
        with suppress(PermissionError):
            return os.replace(new, old)
        time.sleep(pause)
    return os.replace(new, old)


def _copy_permissions(old: Path, new: Path) -> None:
    status = old.stat()
    mode = stat.S_IMODE(status.st_mode)
    if sys.platform != "win32":
        try:
            os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        except OSError:  # What the old group could do must not pass to another.
            mode &= ~stat.S_IRWXG
    new.chmod(mode)


@contextmanager
def _staging(parent: Path) -> Iterator[Path]:
    """A private folder, which also catches a library's own temporary files. It is locked while in use."""
    while True:
        folder = parent / f"{_STAGING}{os.urandom(8).hex()}"
        folder.mkdir(0o700)
        try:
            if lock := _new_lock(folder):
                with lock:
                    yield folder
                return
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            if folder.exists():  # Windows keeps a folder while another save is looking into it.
                time.sleep(0.1)
                shutil.rmtree(folder, ignore_errors=True)


def _new_lock(folder: Path) -> BinaryIO | None:
    """None if another save took the folder for an abandoned one first."""
    try:
        lock = (folder / _LOCK).open("xb")
    except FileNotFoundError:
        return None
    if sys.platform != "win32":  # There, an open file cannot be removed, which is lock enough.
        import fcntl

        with suppress(OSError):  # Where there are no locks, nobody can take this one either.
            fcntl.flock(lock, fcntl.LOCK_EX)
    if (folder / _LOCK).exists():
        return lock
    lock.close()
    return None


def _clear_abandoned(parent: Path) -> None:
    """Removes what killed saves left. The system frees a lock when its process ends."""
    with suppress(OSError):
        for folder in [parent / name for name in os.listdir(parent) if name.startswith(_STAGING)]:
            with suppress(OSError):
                if not os.listdir(folder):
                    folder.rmdir()
                elif sys.platform == "win32":
                    (folder / _LOCK).unlink()
                    shutil.rmtree(folder)
                else:
                    import fcntl

                    with (folder / _LOCK).open("r+b") as lock:
                        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        shutil.rmtree(folder)
