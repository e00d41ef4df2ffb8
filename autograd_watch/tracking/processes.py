"""Whether a process on this machine is still there."""

import contextlib
import os
import time
from pathlib import Path

_CLOCK_SLACK = 30


def is_running(pid: int, since: float) -> bool:
    """On POSIX only. One that began after `since` merely has the id again, as in a container."""
    try:
        os.kill(pid, 0)  # Signal 0 is never sent. It only asks if the process exists.
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    with contextlib.suppress(OSError, ValueError, IndexError):  # Only Linux tells more.
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        uptime = float(Path("/proc/uptime").read_text().split()[0])
        began = time.time() - uptime + int(fields[19]) / os.sysconf("SC_CLK_TCK")
        return fields[0] not in "ZX" and began <= since + _CLOCK_SLACK
    return True
