"""The temporary folder in which a run's script and its modules lie."""

import io
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

from afield_proto import limits


class ScriptFolder:
    """Unpacks what was sent, and afterwards removes that, but nothing that the script has made."""

    def __init__(self, files: bytes, working_folder: str, say: Callable[[str], None]) -> None:
        self._working_folder, self._say = working_folder, say
        with zipfile.ZipFile(io.BytesIO(files)) as archive:
            if sum(each.file_size for each in archive.infolist()) > limits.SCRIPT_BYTES:
                raise ValueError("its files are too large")
            self._root = Path(tempfile.mkdtemp(prefix="afield-run-"))
            self.code, self.secrets = self._root / "code", self._root / "secrets"
            self.secrets.mkdir()
            self._sent = [Path(archive.extract(each, self.code)) for each in archive.infolist()]

    def remove(self) -> None:
        """Scripts often write their results beside themselves."""
        shutil.rmtree(self.secrets, ignore_errors=True)
        try:
            for path in self._sent:
                path.unlink(missing_ok=True)
                shutil.rmtree(path.parent / "__pycache__", ignore_errors=True)
            if any(x.is_symlink() or not x.is_dir() for x in self.code.rglob("*")):
                place = tempfile.mkdtemp(prefix="afield-results-", dir=self._working_folder or ".")
                for path in self.code.iterdir():
                    shutil.move(path, place)
                self._say(f"what the script wrote beside itself is in {os.path.abspath(place)}")
        except OSError as error:
            self._say(f"what the script wrote beside itself stays in {self.code}: {error}")
        else:
            shutil.rmtree(self._root, ignore_errors=True)
