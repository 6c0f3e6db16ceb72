"""`afield page`, which serves any cluster's status page on the machine of whoever looks at it."""

import asyncio
import secrets
import signal
import threading
import webbrowser

import click

from afield_proto.endpoint.access import Access
from afield_proto.endpoint.address import Address
from afield_proto.v1 import cluster_pb2 as pb
from afield_service.commands.target import Cluster
from afield_service.config.options import LISTEN, SWITCH, Option

OPTIONS = {
    "http": Option("--http", LISTEN, "127.0.0.1:0", "Where to serve it, on loopback."),
    "no_browser": Option("--no-browser", SWITCH, "false", "Only print its address."),
}


async def serve(cluster: Cluster, listen: Address, *, opens_browser: bool) -> None:
    """Until Ctrl-C."""
    from afield_service.coordinator.web import server

    async def ask() -> pb.ClusterStatus:
        status: pb.ClusterStatus = await asyncio.to_thread(cluster.ask, "Status", pb.Empty())
        return status

    await ask()
    # One of its own, so that the cluster's token is in no terminal and no browser.
    password, stop = secrets.token_urlsafe(16), asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
    serving = server.running(listen, Access(password), ask, cluster.address, cluster.stop_commands)
    async with serving as url:
        click.echo(f"The page of {cluster.address} is at {url} until you press Ctrl-C.")
        click.echo(f"Its password, with any user name, is {password}")
        if opens_browser:
            # Without the password, since a browser's command line is there for all to see.
            threading.Thread(target=webbrowser.open, args=(url,), daemon=True).start()
        await stop.wait()
