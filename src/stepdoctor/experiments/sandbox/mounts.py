"""Plans the mounts that let a run write, while the real files stay read-only beneath them."""

import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

_SYSTEM = {"bin", "boot", "dev", "etc", "proc", "run", "sbin", "snap", "sys", "usr", "var"}
_ABSOLUTE_PATH = re.compile(r"""(?<![^\s="'])/[^\s:,"']+""")
# A folder with a mount in it is built anew for every run. Past these it, or a file, is read-only.
_MOST_ENTRIES = 200
_MOST_COPIED_BYTES = 64 << 20


class Mount(NamedTuple):
    """One mount. An overlay's `source` is the folder that holds its `upper` and `work`."""

    kind: Literal["overlay", "writable", "read-only"]
    source: str
    target: str


def file_systems() -> dict[Path, str]:
    """The type of the file system at each mount point."""
    return {Path(part.mountpoint): part.fstype for part in psutil.disk_partitions(all=True)}


def data_folders(projects: list[Path]) -> list[Path]:
    """Where else scripts write: home, the likes of /data, and the folders that they are told of."""
    points = file_systems()
    # To look inside a folder of mounts could wake an automounter.
    tops = [top for top in Path("/").iterdir() if not any(top in p.parents for p in points)]
    links = [path for folder in projects for path in folder.glob("*") if path.is_symlink()]
    named = _ABSOLUTE_PATH.findall(" ".join([*sys.argv[1:], *os.environ.values()]))
    found = {Path("/var/tmp"), Path.home()}
    for path in (Path(os.path.realpath(name)) for name in (*tops, *links, *named)):
        folder = next(filter(os.path.isdir, (path, *path.parents)))
        if folder.name and folder.parts[1] not in _SYSTEM and os.access(folder, os.W_OK):
            found.add(folder)
    return [folder for folder in found if os.path.isdir(folder)]


def plan(folders: Iterable[Path], layers: Path) -> list[Mount]:
    """Mounts, outermost first, under which all that is written to `folders` goes to `layers`."""
    points = list(file_systems())
    mounts: dict[Path, Mount] = {}
    for folder in sorted({folder.resolve() for folder in folders}):
        if not _is_covered(folder, mounts):
            mounts |= {Path(mount.target): mount for mount in _cover(folder, points, layers)}
    planned = list(mounts.values())
    hidden = [path for path in _server_sockets() if not is_writable(path, planned)]
    return planned + [Mount("read-only", os.devnull, str(path)) for path in hidden]


def is_writable(path: Path, mounts: list[Mount]) -> bool:
    """Whether a copy lies at this path. If not, the real file does."""
    kinds = [mount.kind for mount in mounts if path.is_relative_to(mount.target)]
    return bool(kinds) and kinds[-1] != "read-only"


def _is_covered(folder: Path, mounts: dict[Path, Mount]) -> bool:
    for path in (folder, *folder.parents):
        if path in mounts:
            return path == folder or mounts[path].kind == "overlay"
        # In a user namespace, an overlay can't write beneath a folder that someone else owns.
        if ((status := path.stat()).st_uid, status.st_gid) != (os.getuid(), os.getgid()):
            break
    return False


def _cover(folder: Path, points: list[Path], layers: Path) -> Iterator[Mount]:
    layer = Path(tempfile.mkdtemp(dir=layers))
    if not any(folder in point.parents for point in points):
        (layer / "upper").mkdir()
        (layer / "work").mkdir()
        yield Mount("overlay", str(layer), str(folder))
        return
    # An overlay would hide the mounts within, so this folder is built from its entries.
    entries = list(folder.iterdir())
    if not folder.name or len(entries) > _MOST_ENTRIES:
        return
    yield Mount("writable", str(layer), str(folder))
    room = _MOST_COPIED_BYTES
    for entry in entries:
        stand_in = layer / entry.name
        with suppress(OSError):  # What we can't read, the script can't either.
            if entry.is_symlink():
                stand_in.symlink_to(entry.readlink())
            elif entry.is_dir():
                stand_in.mkdir()
                if os.access(entry, os.X_OK):
                    inner = list(_cover(entry, points, layers))
                    yield from inner or [Mount("read-only", str(entry), str(entry))]
            elif entry.is_file() and (size := entry.stat().st_size) <= room:
                room -= size
                shutil.copy2(entry, stand_in)
            elif entry.is_file():
                stand_in.touch()
                yield Mount("read-only", str(entry), str(entry))


def _server_sockets() -> set[Path]:
    """A database or a tracker may listen on a file, which stays open on a read-only mount."""
    rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = {Path(os.path.realpath(os.fsdecode(row[7]))) for row in rows if row[7:]}
    return {path for path in paths if os.access(path, os.W_OK) and path.is_socket()}
