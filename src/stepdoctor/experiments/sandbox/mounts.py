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
_LARGEST_COPY = 16 << 20  # Copied for every run, so larger files are shown read-only.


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
    covered: list[Path] = []
    for folder in sorted({folder.resolve() for folder in folders}):
        if not any(_is_written_through(outer, folder) for outer in covered):
            covered.append(folder)
    mounts = [mount for folder in covered for mount in _cover(folder, points, layers)]
    overlaid = {Path(mount.target) for mount in mounts}
    hidden = [path for path in _server_sockets() if overlaid.isdisjoint(path.parents)]
    return mounts + [Mount("read-only", os.devnull, str(path)) for path in hidden]


def _is_written_through(outer: Path, folder: Path) -> bool:
    """In a user namespace, an overlay can't write beneath a folder that someone else owns."""
    between = [path for path in (folder, *folder.parents) if outer in path.parents]
    owners = {(status.st_uid, status.st_gid) for status in map(os.stat, between)}
    return owners == {(os.getuid(), os.getgid())} and outer.name != ""


def _cover(folder: Path, points: list[Path], layers: Path) -> Iterator[Mount]:
    if not folder.name:  # The root stays read-only.
        return
    layer = Path(tempfile.mkdtemp(dir=layers))
    if not any(folder in point.parents for point in points):
        (layer / "upper").mkdir()
        (layer / "work").mkdir()
        yield Mount("overlay", str(layer), str(folder))
        return
    # An overlay would hide the mounts within, so this folder is built from its entries.
    yield Mount("writable", str(layer), str(folder))
    for entry in folder.iterdir():
        stand_in = layer / entry.name
        with suppress(OSError):  # What we can't read, the script can't either.
            if entry.is_symlink():
                stand_in.symlink_to(entry.readlink())
            elif entry.is_dir():
                stand_in.mkdir()
                if os.access(entry, os.X_OK):
                    yield from _cover(entry, points, layers)
            elif entry.is_file() and entry.stat().st_size <= _LARGEST_COPY:
                shutil.copy2(entry, stand_in)
            elif entry.is_file():
                stand_in.touch()
                yield Mount("read-only", str(entry), str(entry))


def _server_sockets() -> set[Path]:
    """A database or a tracker may listen on a file, which stays open on a read-only mount."""
    rows = (line.split(maxsplit=7) for line in Path("/proc/net/unix").read_bytes().splitlines())
    paths = {Path(os.path.realpath(os.fsdecode(row[7]))) for row in rows if row[7:]}
    return {path for path in paths if os.access(path, os.W_OK) and path.is_socket()}
