"""Files are made in a hidden folder beside their place, and only renamed into it."""

import os
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from flow2onnx.errors import UsageError, WriteError


@dataclass
class Staging:
    target: Path  # with links resolved
    folder: Path
    inputs: Sequence[Path]  # never to be overwritten
    is_in_use: bool = False  # the target refers to data in the folder, which therefore must stay

    def write(self, name: str, chunks: Iterable[bytes | memoryview]) -> Path:
        path = self.folder / name
        with writing(self.target), path.open("wb") as file:
            file.writelines(chunks)
        return path

    def put_in_place(self, staged: Path, name: str | None = None) -> None:
        """Make a staged file the target, or the file of this name beside it."""
        place = self.target.with_name(name or self.target.name)
        with writing(place):
            place.parent.mkdir(parents=True, exist_ok=True)
            with suppress(OSError):
                shutil.copymode(place, staged)
            os.replace(staged, place)

    def put_all_in_place(self, renames: Sequence[tuple[Path, str]]) -> None:
        """Give staged files these names beside the target, in order. On failure, undo that in reverse."""
        earlier: list[tuple[Path, Path | None]] = []
        self.is_in_use = True
        try:
            for staged, name in renames:
                place = self.target.with_name(name)
                earlier.append((place, self.duplicate(place) if place.is_file() else None))
                self.put_in_place(staged, name)
        except BaseException:
            for place, backup in reversed(earlier):
                if backup:
                    os.replace(backup, place)
                else:
                    place.unlink(missing_ok=True)
            self.is_in_use = False
            raise
        self.is_in_use = False

    def duplicate(self, file: Path) -> Path:
        """A second name for a file, in the staging folder."""
        copy = self.folder / f"copy-{os.urandom(8).hex()}"
        with writing(self.target):
            try:
                os.link(file, copy)
            except OSError:
                shutil.copyfile(file, copy)  # the file system has no links
        return copy


@contextmanager
def staging(output: Path, inputs: Sequence[Path] = ()) -> Iterator[Staging]:
    """Fails at once if `output` cannot be written. Whatever is not put in place is removed."""
    check_place(output, inputs)
    target = Path(os.path.realpath(output))
    parent = next(folder for folder in target.parents if os.path.exists(folder))
    prefix = f".flow2onnx-{zlib.crc32(os.fsencode(target.name)):08x}-"
    stage = Staging(target, parent / f"{prefix}{os.urandom(8).hex()}", inputs)
    with writing(output):
        stage.folder.mkdir()  # on Windows, files from a `mkdtemp` folder stay readable only by their owner
    try:
        with _lock(stage.folder):
            stage.write("locked", [])
            yield stage
    finally:
        if not stage.is_in_use:
            shutil.rmtree(stage.folder, ignore_errors=True)
    _remove_abandoned(parent.glob(f"{prefix}*"))


def write_file(path: Path, content: bytes, inputs: Sequence[Path] = ()) -> None:
    with staging(path, inputs) as stage:
        stage.put_in_place(stage.write("content", [content]))


def check_place(path: Path, inputs: Iterable[Path]) -> None:
    """Refuse a place that holds an input, or anything but a file."""
    if os.path.isdir(path):
        raise UsageError(f"{path} is a folder: name a file to write")
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"{path} is no ordinary file: name a file to write")
    for other in inputs:
        both_exist = os.path.exists(path) and os.path.exists(other)
        if os.path.samefile(path, other) if both_exist else os.path.realpath(path) == os.path.realpath(other):
            raise UsageError(f"writing {path} would overwrite a file that this run uses: choose another name")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise WriteError(
            f"cannot write {path} ({error.strerror or error}): make room, or choose another place"
        ) from error


@contextmanager
def _lock(folder: Path) -> Iterator[bool]:
    """Tells whether we hold the folder's lock, which the system lets go of when a process is killed."""
    if sys.platform == "win32":
        yield False
        return
    import fcntl

    descriptor, is_held = os.open(folder, os.O_RDONLY), False
    try:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            is_held = True
        yield is_held
    finally:
        os.close(descriptor)


def _remove_abandoned(folders: Iterable[Path]) -> None:
    """What killed runs left behind. An empty folder may belong to a run that is about to lock it."""
    for folder in folders:
        with suppress(OSError):
            if any(folder.iterdir()):
                with _lock(folder) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(folder)
