"""A real `sshd` on loopback, with its own keys, and a home for whoever logs in to it."""

import contextlib
import getpass
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil

from daemons import free_address, until

SSHD = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
SSH = shutil.which("ssh")
ADDRESS = "ssh://box"


def new_key(path, passphrase=""):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", passphrase, "-f", path], check=True)
    return path


class Box(contextlib.ExitStack):
    """`ssh box` leads to it, for a process that has `env`. Its PATH has this Python by default."""

    def __init__(self, daemons, *settings, path=None, **variables):
        super().__init__()
        assert SSHD and SSH, "these tests need OpenSSH's server and client"
        self._daemons, self.folder = daemons, daemons.folder / f"box-{free_address()[10:]}"
        self.home = self.folder / "the home"
        self.home.mkdir(parents=True)
        self.port = int(free_address().partition(":")[2])
        self.key, host_key = new_key(self.folder / "key"), new_key(self.folder / "host")
        self.known_hosts = self.folder / "known_hosts"
        self.known_hosts.write_text(f"box {Path(f'{host_key}.pub').read_text()}")
        variables = {
            "HOME": self.home,
            "PATH": path or f"{Path(sys.executable).parent}:/usr/bin:/bin",
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_NO_INDEX": "true",
        } | variables
        lines = [
            *settings,
            f"ListenAddress 127.0.0.1:{self.port}",
            f"HostKey {host_key}",
            f"AuthorizedKeysFile {self.key}.pub",
            "SetEnv " + " ".join(f'"{name}={value}"' for name, value in variables.items()),
            *("PidFile none", "StrictModes no", "UsePAM no", "PermitUserRC no"),
            *("PasswordAuthentication no", "KbdInteractiveAuthentication no"),
        ]
        (self.folder / "sshd_config").write_text("\n".join(lines) + "\n")
        self.configure()
        # `ssh` finds its settings through the user database, and not through HOME.
        (program := self.folder / "bin/ssh").parent.mkdir()
        program.write_text(f'#!/bin/sh\nexec {SSH} -F {shlex.quote(str(self.config))} "$@"\n')
        program.chmod(0o755)
        self.env = {"PATH": f"{program.parent}:{os.environ['PATH']}"}
        self.callback(self._end_all)
        self.start()

    @property
    def config(self):
        return self.folder / "ssh_config"

    def configure(self, *lines, port=None):
        """The client's settings. Those that are given go before the usual ones."""
        usual = [
            "Host box",
            "HostName 127.0.0.1",
            f"Port {port or self.port}",
            f"User {getpass.getuser()}",
            "Host *",
            "HostKeyAlias box",
            f"IdentityFile {self.key}",
            f"UserKnownHostsFile {self.known_hosts}",
            *("IdentitiesOnly yes", "IdentityAgent none", "GlobalKnownHostsFile none"),
        ]
        self.config.write_text("\n".join([*lines, *usual]) + "\n")

    def start(self):
        if os.geteuid() == 0:
            # Its service would make this, and only root's sshd needs it.
            os.makedirs("/run/sshd", exist_ok=True)
        self.server = self._daemons.start([SSHD, "-D", "-e", "-f", self.folder / "sshd_config"])
        self.server.expect("Server listening")

    def stop(self):
        """Its sessions end too. What they have left running stays."""
        server = psutil.Process(self.server.pid)
        for process in [*server.children(), server]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.server.wait()
        until(lambda: socket.socket().connect_ex(("127.0.0.1", self.port)))

    def ssh_processes(self):
        """The clients that were started with its settings, by any process."""
        return _processes(lambda each: str(self.config) in each.cmdline())

    def processes(self):
        """All that its logins have started."""
        return _processes(lambda each: each.environ().get("HOME") == str(self.home))

    def cut(self):
        for process in self.ssh_processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def _end_all(self):
        while processes := [*self.processes(), *self.ssh_processes()]:
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
            until(lambda: not any(map(_is_alive, processes)))


def _is_alive(process):
    with contextlib.suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def _processes(is_wanted):
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if is_wanted(process) and _is_alive(process):
                found.append(process)
    return found
