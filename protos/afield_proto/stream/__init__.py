"""An ordered stream of frames that survives a broken connection. It does no network I/O."""
