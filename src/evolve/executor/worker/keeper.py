"""The worker's parent. It runs nothing of the user's, so it is always free to end all that the worker started."""

import os
import select
import sys
import traceback
from contextlib import suppress

from evolve.executor.worker import processes
from evolve.executor.worker.confinement import build_confinement
from evolve.executor.worker.layout import make_layout
from evolve.executor.worker.protocol import Channel, Start
from evolve.executor.worker.server import WorkerServer

_CHECK_MILLISECONDS = 500


def main() -> None:
    """Fork the worker, wait until it ends or the coordinator disconnects, and kill all remaining processes."""
    inherited = processes.list_descriptors() - {0, 1, 2}  # They must stay open for as long as the keeper lives.
    channel = Channel.from_standard_streams()
    try:
        start = channel.receive()
    except EOFError:
        return
    assert isinstance(start, Start)
    confinement = build_confinement(start, make_layout(start))
    processes.adopt_orphans()
    confinement.before_worker()
    ended, alive = os.pipe()
    worker = os.fork()
    if worker == 0:
        try:
            for descriptor in (ended, *inherited):
                os.close(descriptor)
            with suppress(EOFError):
                WorkerServer(start, confinement, channel).serve()
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(0)
    os.close(alive)
    try:
        _wait_for_either(channel, ended, worker)
    finally:
        processes.Descendants().kill()
    sys.stderr.flush()
    os._exit(0)


def _wait_for_either(channel: Channel, ended: int, worker: int) -> None:
    """Return when the coordinator hangs up or the worker ends."""
    poll = select.poll()
    poll.register(channel.incoming, select.POLLHUP)
    poll.register(ended, select.POLLIN)
    while not poll.poll(_CHECK_MILLISECONDS) and os.waitpid(worker, os.WNOHANG)[0] == 0:
        pass
