"""Keeps a child process from outliving its parent, however the parent ends."""

import subprocess

_SCRIPT = 'read line || { kill -s "$1" -- "$2"; [ -z "$3" ] || rm -rf -- "$3"; }'


class Watchdog:
    """A shell that waits on a pipe from this process, and signals the child if that just closes."""

    def __init__(self, pid: int, signal_name: str, folder: str = "") -> None:
        """A negative `pid` is a process group. `folder` is removed too."""
        self._shell = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "afield-watchdog", signal_name, str(pid), folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def dismiss(self) -> None:
        self._shell.kill()
        self._shell.wait()
        self.close_lifeline()

    def close_lifeline(self) -> None:
        """A forked child must, or the pipe would stay open for as long as it lives."""
        assert self._shell.stdin
        self._shell.stdin.close()
