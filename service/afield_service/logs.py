"""The daemons' logs."""

import logging


def configure(level: str) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("afield").setLevel(level.upper())
