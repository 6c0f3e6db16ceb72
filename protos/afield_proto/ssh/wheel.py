"""Packs the running afield as a wheel, however it was installed."""

import base64
import hashlib
import importlib.metadata
import io
import zipfile

from afield_proto.ssh import release

_WHEEL = b"Wheel-Version: 1.0\nGenerator: afield\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def build() -> tuple[str, bytes]:
    """Its file's name, and its content."""
    installed = importlib.metadata.distribution("afield")
    stem = f"afield-{installed.version}"
    files = release.files() | {f"{stem}.dist-info/WHEEL": _WHEEL}
    for name in ("METADATA", "entry_points.txt"):
        files[f"{stem}.dist-info/{name}"] = (installed.read_text(name) or "").encode()
    record = f"{stem}.dist-info/RECORD"
    rows = [f"{path},sha256={_hash(content)},{len(content)}\n" for path, content in files.items()]
    files[record] = "".join([*rows, f"{record},,\n"]).encode()
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for path, content in files.items():
            archive.writestr(path, content)
    return f"{stem}-py3-none-any.whl", packed.getvalue()


def _hash(content: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
