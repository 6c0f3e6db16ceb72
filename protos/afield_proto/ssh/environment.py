"""On the far machine: makes a virtual environment for a release of afield, in the user's cache.

It lies on top of the Python that runs this. So it sees that one's packages, and changes none.
"""

import fcntl
import hashlib
import os
import platform
import shutil
import site
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from pathlib import Path

from afield_core.errors import ClusterUnreachableError

# They are wanted, but a machine that cannot fetch them still serves.
_EXTRAS = ("special", "data", "http", "s3")
_PIP = ("-m", "pip", "install", "--disable-pip-version-check", "--no-input", "--no-user")
_LINES_SHOWN = 6


def python_for(release: str) -> str:
    """Where that environment's Python is, or will be. Machines may share a home."""
    base = f"{sys.executable} {sys.version} {platform.machine()}"
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    name = f"{release}-{hashlib.sha256(os.fsencode(base)).hexdigest()[:8]}"
    return os.path.abspath(os.path.join(cache, "afield", name, "bin", "python"))


def ensure(
    release: str, fetch_wheel: Callable[[], tuple[str, bytes]], say: Callable[[str], None]
) -> str:
    """Gives its Python. One that was left half made is made again."""
    python = python_for(release)
    folder = Path(python).parents[1]
    ready = folder / "ready"
    try:
        if not ready.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with open(f"{folder}.lock", "ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                if not ready.exists():
                    say(f"this release of afield is not there yet. Installing it in {folder}")
                    _make(folder, python, *fetch_wheel(), say, lock.fileno())
                    ready.touch()
    except ClusterUnreachableError:
        raise
    except OSError as error:
        raise ClusterUnreachableError(
            f"cannot make an environment in {folder.parent}: {error.strerror or error}. Make room "
            "there, set XDG_CACHE_HOME, or install afield and name its Python as remote_python."
        ) from None
    return python


def _make(
    folder: Path, python: str, name: str, content: bytes, say: Callable[[str], None], lock: int
) -> None:
    import venv

    def failure(*arguments: str) -> str | None:
        # It holds the lock too, since it may outlive this process.
        done = subprocess.run(
            [python, "-P", *arguments],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            pass_fds=[lock],
        )
        lines = (done.stderr or done.stdout).strip().splitlines()[-_LINES_SHOWN:]
        return "".join(f"\n  {line:.400}" for line in lines) + "\n" if done.returncode else None

    shutil.rmtree(folder, ignore_errors=True)
    venv.create(folder, symlinks=True)
    places = {"base": str(folder), "platbase": str(folder)}
    packages = Path(sysconfig.get_path("purelib", "venv", places))
    below = [site.getusersitepackages()] * bool(site.ENABLE_USER_SITE) + site.getsitepackages()
    lines = [f"import site; site.addsitedir({each!a})\n" for each in below if os.path.isdir(each)]
    (packages / "afield-base.pth").write_text("".join(lines))
    (wheel := folder / name).write_bytes(content)

    if failure("-m", "pip", "--version") and failure("-m", "ensurepip"):
        raise ClusterUnreachableError(
            f"{sys.executable} has neither pip nor ensurepip. Install one (on Debian and Ubuntu, "
            "the package python3-venv), or name another Python as remote_python."
        )
    # By its path, so no index is asked for afield. Another release may show through from below.
    failed = failure(*_PIP, "--no-index", "--no-deps", "--ignore-installed", str(wheel))
    options = "--prefer-binary", "--retries=2"
    if not failed and failure(*_PIP, *options, f"{wheel}[{','.join(_EXTRAS)}]"):
        failed = failure(*_PIP, *options, str(wheel))
        for extra in () if failed else _EXTRAS:
            # There may be no index to reach.
            if failure(*_PIP, *options, "--retries=0", f"{wheel}[{extra}]"):
                say(f"the extra {extra!r} could not be installed, and is left out")
    if failed:
        raise ClusterUnreachableError(
            f"pip could not install afield's dependencies:{failed}Give pip there an index that it "
            "can reach (`pip config set global.index-url URL`), or name a Python that has the "
            "dependencies as remote_python."
        )
    wheel.unlink()
