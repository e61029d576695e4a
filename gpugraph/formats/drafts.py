"""Replaces files all at once, and clears up after a save that was killed.

New files are drafted in a hidden folder beside their targets. One file then takes its place by a
rename. Several first become links through the draft's `now`, which leads to the old files; one
rename turns it to the new ones, and the links become files again. So whenever a save is killed,
any reader finds all of the old files or all of the new.
"""

from __future__ import annotations

import filecmp
import json
import os
import re
import shutil
import stat
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from contextvars import ContextVar
from pathlib import Path

_NAME = re.compile(r"\.gpugraph-[0-9a-f]{16}\.tmp")
#: How long a save waits while another puts its files into the same folder.
_PATIENCE_SECONDS = 60.0


def _alone(path: Path) -> AbstractContextManager[bool]:
    return nullcontext(True)


#: Surrounds each save, and says whether this process is to write it. A job of ranks sets its own.
turn: Callable[[Path], AbstractContextManager[bool]] = _alone
#: Set within a turn if another process has just saved the same path. Equal files are left alone.
follows_another = ContextVar("follows_another", default=False)


def _lock(descriptor: int, release: bool = False) -> bool | None:
    """Whether the lock was free; None where there are no locks. It ends with its process."""
    try:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_UN if release else fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except (ImportError, OSError):
        return None
    return True


@contextmanager
def _exclusive(folder: Path) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(PermissionError):  # a folder may be writable but not readable
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            stack.callback(_lock, descriptor, release=True)  # a forked child has it open too
            deadline = time.monotonic() + _PATIENCE_SECONDS
            while _lock(descriptor) is False:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"cannot write in {folder}: another save keeps it locked")
                time.sleep(0.01)
        yield


def draft_behind(path: Path) -> str | None:
    """The name of the draft that `path` is a link into, if it is one."""
    parts = path.readlink().parts if path.is_symlink() else ()
    return parts[-3] if len(parts) > 2 and _NAME.fullmatch(parts[-3]) else None


class Draft:
    """A hidden folder. `new/3` is the new file for target number 3, and `old/3` the former one."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path.parent

    def file(self, number: int) -> Path:
        return self.path / "new" / str(number)

    def commit(
        self, targets: Sequence[Path], stale: Callable[[], Iterable[Path]] | None = None
    ) -> None:
        """Put the new files in place, and remove the `stale` ones. A program must come last."""
        if follows_another.get() and self._equals(targets):
            return
        for number, target in enumerate(targets):
            with suppress(FileNotFoundError, NotADirectoryError):  # another save may remove it
                self.file(number).chmod(stat.S_IMODE(target.stat().st_mode))
        if len(targets) == 1 and stale is None:
            os.replace(self.file(0), targets[0])
            return
        with _exclusive(self.folder):
            clear_dead(self.folder)
            gone = [path.parent.resolve() / path.name for path in stale()] if stale else []
            paths = [*targets, *gone]
            linked = self._keep_old(paths)
            names = [os.path.relpath(path, self.folder) for path in paths]
            plan = {"names": names, "written": len(targets), "linked": linked}
            with (self.path / "next").open("w") as file:
                json.dump(plan, file)
                file.flush()
                os.fsync(file.fileno())
            os.replace(self.path / "next", self.path / "plan")
            try:
                if linked:
                    for number, path in enumerate(paths):
                        through = os.path.relpath(self.path, path.parent.resolve())
                        self._link(path, Path(through, "now", str(number)))
                    self._link(self.path / "now", Path("new"))
            finally:
                self.settle()

    def _equals(self, targets: Sequence[Path]) -> bool:
        with suppress(OSError):
            return all(filecmp.cmp(self.file(n), t, shallow=False) for n, t in enumerate(targets))
        return False

    def _keep_old(self, paths: Sequence[Path]) -> bool:
        """False on a file system without links, such as FAT or a mounted bucket."""
        (self.path / "old").mkdir()
        try:
            (self.path / "now").symlink_to("old")
            for number, path in enumerate(paths):
                if path.is_symlink():
                    (self.path / "old" / str(number)).symlink_to(path.resolve())
                elif path.exists():
                    os.link(path, self.path / "old" / str(number))
        except OSError:
            return False
        return True

    def _link(self, path: Path, to: Path) -> None:
        (self.path / "next").symlink_to(to)
        os.replace(self.path / "next", path)

    def settle(self) -> None:
        """Finish the commit, or undo it if `now` was never turned. It can be repeated."""
        if not (self.path / "plan").exists():
            return
        plan = json.loads((self.path / "plan").read_text())
        paths = [self.folder / name for name in plan["names"]]
        if plan["linked"]:
            for number, path in enumerate(paths):
                if draft_behind(path) != self.path.name:
                    continue
                if os.path.lexists(file := self.path / "now" / str(number)):
                    os.replace(file, path)
                else:
                    path.unlink()
        elif self.file(last := plan["written"] - 1).exists():
            if not all(path.parent.resolve().is_relative_to(self.folder) for path in paths):
                raise OSError(f"cannot write in {self.folder}: a link leads out of it")
            # While the program is missing, nobody can load a mix.
            for path in paths[last:]:
                path.unlink(missing_ok=True)
            for number, path in enumerate(paths[: last + 1]):
                if self.file(number).exists():
                    os.replace(self.file(number), path)
        (self.path / "plan").unlink()


def clear_dead(folder: Path) -> None:
    """Settle and remove each draft whose process is gone. What we may not touch stays."""
    with suppress(OSError):
        for path in (folder / name for name in os.listdir(folder) if _NAME.fullmatch(name)):
            if not path.is_symlink():
                with suppress(OSError, ValueError), (path / "lock").open("ab") as lock:
                    if _lock(lock.fileno()):
                        Draft(path).settle()
                        shutil.rmtree(path)


@contextmanager
def drafting(folder: Path, targets: Sequence[Path]) -> Iterator[Draft]:
    """A locked draft in `folder`, a real path. Missing folders are made, and stay if used."""
    new_folders = {parent for target in targets for parent in target.parents if not parent.exists()}
    path = None
    try:
        for target in targets:
            if target.is_dir():
                raise IsADirectoryError(f"cannot write {target}: it is a folder")
            if target.exists() and not target.is_file():
                raise OSError(f"cannot write {target}: it is a device, pipe or socket")
            target.parent.mkdir(parents=True, exist_ok=True)
        clear_dead(folder)
        with ExitStack() as stack:
            while True:  # until it is locked, another save may take it for dead
                (path := folder / f".gpugraph-{os.urandom(8).hex()}.tmp").mkdir(parents=True)
                with suppress(FileNotFoundError):
                    lock = stack.enter_context((path / "lock").open("ab"))
                    if _lock(lock.fileno()) is not False and (path / "lock").exists():
                        (path / "new").mkdir()
                        break
            yield Draft(path)
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, f"cannot write {targets[-1]}: {error.strerror}") from error
    finally:
        if path is not None and not os.path.exists(path / "plan"):
            shutil.rmtree(path, ignore_errors=True)
        for parent in sorted(new_folders, reverse=True):
            with suppress(OSError):
                parent.rmdir()  # which succeeds only if nothing was written
