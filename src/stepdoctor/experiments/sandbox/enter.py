"""`python enter.py MOUNTS COMMAND...`, in new namespaces: makes the mounts, then runs the command.

It is process 1 there, so all that the command started ends with it. It imports nothing of ours.
"""

import ctypes
import fcntl
import json
import os
import socket
import struct
import sys

# From Linux's headers. The system call has this number on every common processor.
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _MOUNT_ATTR_RDONLY = 442, -100, 0x8000, 1
_MS_BIND, _MS_REC = 0x1000, 0x4000
_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL = 47, 4


def _call(function: str, path: str, *arguments: bytes | int | None) -> None:
    words = (ctypes.c_long(word) if isinstance(word, int) else word for word in arguments)
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*words):
        sys.exit(f"{function} failed for {path}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, target: str, kind: bytes | None, flags: int = 0, options: str = "") -> None:
    _call("mount", target, source.encode(), os.fsencode(target), kind, flags, options.encode())


def _set_read_only(target: str, is_read_only: bool, flags: int = 0) -> None:
    set_and_clear = (_MOUNT_ATTR_RDONLY, 0) if is_read_only else (0, _MOUNT_ATTR_RDONLY)
    change = struct.pack("4Q", *set_and_clear, 0, 0)
    _call("syscall", target, _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(target), flags, change, 32)


def _held(path: str) -> str:
    """A name for the real path that still holds when a mount hides it."""
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _make_mounts(mounts: list[list[str]]) -> None:
    sources = [
        (_held(source), _held(target) if kind == "overlay" else "")
        for kind, source, target in mounts
    ]
    _mount("tmpfs", "/dev/shm", b"tmpfs")
    for (kind, _, target), (source, lower) in zip(mounts, sources, strict=True):
        if os.path.isdir(source):
            os.makedirs(target, exist_ok=True)
        if kind == "overlay":
            layers = f"lowerdir={lower},upperdir={source}/upper,workdir={source}/work,userxattr"
            _mount("overlay", target, b"overlay", options=layers)
        else:
            _mount(source, target, None, _MS_BIND | _MS_REC)
    _set_read_only("/", True, _AT_RECURSIVE)
    for target in ["/proc", "/dev/shm", *(to for kind, _, to in mounts if kind != "read-only")]:
        _set_read_only(target, False)


def main() -> None:
    folder = os.getcwd()
    _make_mounts(json.loads(sys.argv[1]))
    os.chdir(folder)  # Until now it was the real one, beneath its overlay.
    with socket.socket() as control:  # The ranks of a job meet on the loopback interface.
        fcntl.ioctl(control, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    _call("prctl", "capabilities", _PR_CAP_AMBIENT, _PR_CAP_AMBIENT_CLEAR_ALL, 0, 0, 0)
    command = os.posix_spawnp(sys.argv[2], sys.argv[2:], os.environ)
    while (ended := os.wait())[0] != command:
        pass
    status = os.waitstatus_to_exitcode(ended[1])
    sys.exit(status if status >= 0 else 128 - status)


if __name__ == "__main__":
    main()
