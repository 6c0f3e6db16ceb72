"""Makes each Python process that has this folder on its PYTHONPATH look like another system's.

AFIELD_TEST_SYSTEM names it. Only what Python shows is changed: the kernel is still Linux.
"""

import ctypes
import errno
import importlib
import os
import re
import sys
import types

CONDA = {
    "os": "memfd_create MFD_.* pidfd_open P_PIDFD copy_file_range RWF_.*",
    "fcntl": "F_.*SEAL.*",
    "mmap": "MADV_FREE",
    "signal": "pidfd_send_signal",
    "socket": "TCP_NOTSENT_LOWAT",
}
# Before Python 3.13.
MACOS = {
    "os": CONDA["os"] + " waitid.* sched_.etaffinity O_PATH O_TMPFILE O_DIRECT O_NOATIME pipe2 "
    "eventfd.* splice posix_fa.* fdatasync getrandom .*xattr .etres.id",
    "fcntl": "F_.*SEAL.* F_.ETPIPE_SZ",
    "mmap": "MADV_(REMOVE|.*HUGEPAGE|DO.*FORK|DO.*DUMP) MAP_POPULATE",
    "resource": "prlimit",
    "select": "epoll EPOLL.*",
    "signal": "pidfd_send_signal SIGRT.* sigtimedwait sigwaitinfo",
    "socket": "SO_PEERCRED SO_PASSCRED TCP_(KEEPIDLE|USER_TIMEOUT|INFO|CORK|QUICKACK) MSG_MORE",
    "time": "CLOCK_BOOTTIME pthread_getcpuclockid",
}
WINDOWS = {
    # Windows has `os.kill`, but it ends the process, even with signal 0.
    "os": MACOS["os"] + " fork.* register_at_fork kill.* .et(e|re)?[ug]id .etpg.* .etsid getgroups "
    "[fl]?chown fchmod fchdir p(read|write)v? (read|write)v sysconf.* confstr.* uname getloadavg "
    "sched_.* .et_blocking f?statvfs lockf mkfifo nice openpty sendfile sync wait[34]? "
    "O_(CLOEXEC|DIRECTORY|NOCTTY|NOFOLLOW|NONBLOCK|D?SYNC) W[A-Z]+ P_ALL P_PG?ID",
    "mmap": "MADV_.* MAP_.* PROT_.*",
    "select": "e?poll E?POLL.* PIPE_BUF",
    "signal": "SIG(?!INT|TERM|ABRT|FPE|ILL|SEGV|_DFL|_IGN).* pthread_.* .etitimer alarm pause "
    "sig(?!nal).* pidfd_send_signal",
    "socket": "AF_UNIX (send|recv)_fds SCM_.* SO_(PEERCRED|PASSCRED|REUSEPORT) MSG_DONTWAIT "
    "TCP_(NOTSENT_LOWAT|USER_TIMEOUT|INFO)",
    "time": "clock_.* CLOCK_.* pthread_getcpuclockid tzset",
}
_readlink = os.readlink


def take_away(names):
    # These choose their ways as they are imported, and have to work on the real kernel.
    for name in ("asyncio", "ctypes.util", "selectors", "shutil", "subprocess"):
        importlib.import_module(name)
    for module_name, patterns in names.items():
        module, pattern = (
            importlib.import_module(module_name),
            re.compile(patterns.replace(" ", "|")),
        )
        for name in filter(pattern.fullmatch, dir(module)):
            delattr(module, name)
    if "select" in names:
        importlib.import_module("tempfile")._O_TMPFILE_WORKS = False
        sys.modules["selectors"].DefaultSelector = sys.modules["selectors"].SelectSelector


def hide_proc_and_sys():
    def hiding(function):
        def call(path, *arguments, **options):
            refuse(path)
            return function(path, *arguments, **options)

        return call

    def refuse(path):
        if str(path).startswith(("/proc/", "/sys/")):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)

    sys.addaudithook(lambda event, given: event in ("open", "os.listdir") and refuse(given[0]))
    os.readlink, os.stat = hiding(os.readlink), hiding(os.stat)


def be_macos():
    take_away(MACOS)
    # It looks for libraries in its own way there, and finds no pool in Accelerate.
    importlib.import_module("threadpoolctl").ThreadpoolController._load_libraries = lambda _: None
    hide_proc_and_sys()
    resource, find = sys.modules["resource"], ctypes.CDLL.__getitem__
    setrlimit = resource.setrlimit

    def find_symbol(library, name):
        if name in ("memfd_create", "malloc_trim", "mallopt", "prctl"):
            raise AttributeError(name)
        return find(library, name)

    def set_limit(kind, limits):
        if kind == resource.RLIMIT_NOFILE and limits[0] > 10_240:
            raise ValueError("current limit exceeds maximum limit")
        setrlimit(kind, limits)

    ctypes.CDLL.__getitem__, resource.setrlimit = find_symbol, set_limit


def be_windows():
    # Both are TerminateProcess there.
    kill, popen = os.kill, importlib.import_module("subprocess").Popen
    popen.terminate = popen.kill = lambda process: process.poll() is None and kill(process.pid, 9)
    no_hang = os.WNOHANG
    take_away(WINDOWS)
    # The real kernel is still waited on as POSIX has it.
    sys.modules["subprocess"].os = types.SimpleNamespace(**vars(os), WNOHANG=no_hang)
    # Or NumPy, which knows that this is Linux, would ask `os.uname`.
    os.environ["NUMPY_MADVISE_HUGEPAGE"] = "0"
    sys.modules.update(dict.fromkeys(["fcntl", "grp", "pty", "pwd", "resource", "termios", "tty"]))
    hide_proc_and_sys()
    load, opener, replace, unlink = ctypes.CDLL.__init__, os.open, os.replace, os.unlink

    def load_library(library, name, *arguments, **options):
        if name is None:
            raise TypeError("LoadLibrary() argument 1 must be str, not None")
        load(library, name, *arguments, **options)

    def deny(path, is_denied):
        if is_denied:
            raise PermissionError(errno.EACCES, "Access is denied", os.fspath(path))

    def require_free(*paths):
        """It must be neither read-only nor open, as far as this process can tell."""
        opened = set()
        for descriptor in range(256):
            try:
                opened.add(_readlink(f"/proc/self/fd/{descriptor}"))
            except OSError:
                continue
        for path in filter(os.path.isfile, paths):
            deny(path, os.path.realpath(path) in opened or not os.stat(path).st_mode & 0o200)

    ctypes.CDLL.__init__ = load_library
    os.open = lambda path, *rest, **more: (
        deny(path, os.path.isdir(path)) or opener(path, *rest, **more)
    )
    os.replace = lambda source, target: require_free(source, target) or replace(source, target)
    os.unlink = os.remove = lambda path, **more: require_free(path) or unlink(path, **more)


{"conda": lambda: take_away(CONDA), "macos": be_macos, "windows": be_windows}[
    os.environ["AFIELD_TEST_SYSTEM"]
]()
