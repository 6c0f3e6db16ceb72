"""The coordinator's read-only page and metrics. Nothing imports this without `--http`."""
