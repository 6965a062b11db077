"""Relative paths, directory locks, and atomic outputs that never overwrite another command's."""

import errno
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ..errors import LabelsetsError

StrPath = str | os.PathLike[str]

# The temporary subdirectory of an output directory that already exists. Only one process can create it.
STAGING_NAME = ".partial"
LOCK_NAME = ".lock"


def to_relative_path(path: Path, directory: Path) -> str:
    """Return `path` relative to `directory`, so that the two can be moved together. Both must be absolute."""
    return Path(os.path.relpath(path, directory) if path.drive == directory.drive else path).as_posix()


def resolve_published(path: StrPath) -> Path:
    """Return the absolute base for relative paths written in `path`, which may be inside an `atomic_output`."""
    return Path(*(part for part in Path(path).resolve().parts if part != STAGING_NAME))


def ensure_new_output(path: StrPath, *, is_directory: bool = False) -> None:
    """Raise LabelsetsError if `path` exists. With `is_directory`, an empty directory is accepted."""
    path = Path(path)
    if not path.exists():
        return
    if not (is_directory and path.is_dir()):
        raise _make_exists_error(path)
    if (temporary_path := path / STAGING_NAME).exists():
        raise LabelsetsError(f"{path} is being written by another command; if none is running, remove {temporary_path}")
    if any(entry.name not in (LOCK_NAME, "lost+found") for entry in path.iterdir()):
        raise _make_exists_error(path)


@contextmanager
def atomic_output(path: StrPath, *, is_directory: bool = False, replace: bool = False) -> Iterator[Path]:
    """Yield a temporary path to write, and publish it as `path` if the block succeeds.

    With `is_directory`, the temporary path is an empty directory. An existing empty directory is filled and not
    replaced, since it may be the working directory or a mount point.
    """
    if not replace:
        ensure_new_output(path, is_directory=is_directory)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    is_in_place = is_directory and target.is_dir()
    temporary_path = target / STAGING_NAME if is_in_place else target.with_name(f".partial-{os.getpid()}-{target.name}")
    try:
        if is_directory:
            temporary_path.mkdir()
    except FileExistsError:
        raise _make_exists_error(path) from None
    try:
        yield temporary_path
        try:
            if replace:
                temporary_path.replace(target)
            elif is_in_place:
                _move_without_overwrite({entry: target / entry.name for entry in temporary_path.iterdir()})
            else:
                _publish_path(temporary_path, target)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise
            raise _make_exists_error(path) from None
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        else:
            temporary_path.unlink(missing_ok=True)


def _move_without_overwrite(targets: dict[Path, Path]) -> None:
    """Move each key to its value. Raise FileExistsError if one of the values exists."""
    if any(target.exists() for target in targets.values()):
        raise FileExistsError(errno.EEXIST, "exists")
    for source, target in targets.items():
        source.rename(target)


def _publish_path(source: Path, target: Path) -> None:
    if source.is_file():
        with suppress(OSError):  # not every file system has hard links
            return os.link(source, target)  # unlike a rename, this fails atomically if `target` exists
    return _move_without_overwrite({source: target})


def _make_exists_error(path: StrPath) -> LabelsetsError:
    return LabelsetsError(f"{path} already exists; choose another output or remove it")


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Lock a directory that is written incrementally. Raise LabelsetsError if another process has locked it.

    The lock is released even if the process is killed. A newly created directory is removed if it is still empty.
    """
    if path.exists() and not path.is_dir():
        raise _make_exists_error(path)
    is_new = not path.exists()
    path.resolve().mkdir(parents=True, exist_ok=True)
    locked_error = LabelsetsError(f"{path} is being written by another command; wait for it, or choose another output")
    flags = os.O_CREAT | os.O_RDWR
    if sys.platform == "win32":
        flags |= os.O_EXCL | os.O_TEMPORARY
    try:
        descriptor = os.open(path / LOCK_NAME, flags)
    except FileExistsError:
        raise locked_error from None
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)  # unlike flock, forked workers do not inherit it
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # any other error means a file system without locks
                os.close(descriptor)
                raise locked_error from None
    try:
        yield
    finally:
        with suppress(OSError):
            (path / LOCK_NAME).unlink()
        os.close(descriptor)
        with suppress(OSError):
            if is_new:
                path.rmdir()
