"""Telling whether another engine's process still runs. Only Linux can say, and only on its own host."""

import os
from contextlib import suppress
from pathlib import Path


def _facts(pid: str) -> tuple[str, str]:
    """Its state, and a name that no other process has or will have."""
    number, _, rest = Path(f"/proc/{pid}/stat").read_text(errors="replace").partition(" ")
    state, *fields = rest.rpartition(") ")[2].split()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return state, f"{boot}{os.readlink('/proc/self/ns/pid')} {number} {fields[18]}"


def own_process() -> str:
    """This process, for `is_running` in another."""
    with suppress(OSError):
        return _facts("self")[1]
    return ""


def is_running(process: str) -> bool | None:
    """None if there is no telling. False for one that a signal has stopped, and for this one."""
    own = own_process()
    if not own or process.partition(" ")[0] != own.partition(" ")[0]:
        return None
    with suppress(OSError):
        state, name = _facts(process.split()[1])
        return name == process != own and state not in "TtXZ"
    return False
