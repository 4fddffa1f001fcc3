"""In every Python that a page starts, moves the default port to the page's own."""

import os
import re

import zmq


def _diverted(method):
    def call(socket, address):
        if re.match(r"tcp://(?!127\.0\.0\.1:)", address):
            raise SystemExit(f"{address} is not loopback, so mark this block as not run")
        return method(socket, re.sub(r":5555$", f":{os.environ['PAGE_PORT']}", address))

    return call


zmq.Socket.bind = _diverted(zmq.Socket.bind)
zmq.Socket.connect = _diverted(zmq.Socket.connect)
