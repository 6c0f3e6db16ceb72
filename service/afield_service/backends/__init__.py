"""Backends: where a worker's tensors lie, and what computes on them."""

from afield_service.backends.device import HOST, Device
from afield_service.config.settings import SettingsError

GROUP = "afield.backends"


def devices_of(backend: str) -> list[Device]:
    """The first is the worker's default device."""
    if backend == "numpy":
        return [HOST]
    # The search reads every installed package's metadata, which a NumPy worker is spared.
    from importlib.metadata import entry_points

    installed = {entry.name.lower(): entry for entry in entry_points(group=GROUP)}
    if backend not in installed:
        names = ", ".join(sorted({"numpy", *installed}))
        raise SettingsError(f"there is no backend {backend!r}. Install it, or choose from {names}.")
    entry = installed[backend]
    try:
        devices = list(entry.load()())
    except ImportError as error:
        package = entry.dist.name if entry.dist else backend
        extras = f"[{','.join(entry.extras)}]" if entry.extras else ""
        raise SettingsError(
            f"the backend {backend!r} cannot be loaded: {error}. "
            f"Run `pip install '{package}{extras}'` where the worker runs."
        ) from None
    names = ", ".join(device.name for device in devices)
    if not devices or len({device.name for device in devices}) < len(devices):
        raise SettingsError(
            f"the backend {backend!r} must list devices with distinct names, not [{names}]"
        )
    return devices
