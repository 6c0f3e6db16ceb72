"""The program that each local worker runs, which reads its settings from standard input."""

import os
import pickle
import sys

from afield_service.config import logs
from afield_service.config.settings import SettingsError
from afield_service.launch.local_workers import when_stdin_closes
from afield_service.worker import daemon


def main() -> None:
    try:
        settings, log_level = pickle.load(sys.stdin.buffer)
    except EOFError:
        return
    when_stdin_closes(lambda: os._exit(0))
    logs.configure(log_level)
    try:
        daemon.serve(settings)
    except SettingsError as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
