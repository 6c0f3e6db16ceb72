"""Runs the `afield` command as `python -m afield_service`."""

from afield_service.cli import main

main()
