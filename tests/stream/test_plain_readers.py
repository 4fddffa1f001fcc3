import os
import shutil
import subprocess
import sys
import threading
import time

import cbor2
import numpy as np
import pytest
import zmq

from malus.stream.publisher import Publisher
from tests.stream.support import ANY_PORT, PLANES, Pins, expected, publish, running

WITHOUT_MALUS = (
    "import runpy, sys; sys.modules['malus'] = None; runpy.run_path('examples/read_stream.py')"
)


def python_reader():
    return [sys.executable, "-u", "-c", WITHOUT_MALUS]


def node_reader():
    node, load = shutil.which("node"), "require('zeromq'); require('cbor-x')"
    if not node or subprocess.run([node, "-e", load], capture_output=True).returncode:
        pytest.skip("needs Node.js and the packages in package.json: run npm install")
    return [node, os.path.normpath("examples/read_stream.cjs")]


@pytest.mark.parametrize("reader", [python_reader, node_reader])
def test_the_example_readers(publisher, reader):
    lines = []
    with running(*reader(), publisher.pub_endpoint) as process:
        thread = threading.Thread(target=lambda: lines.extend(process.stdout))
        thread.start()
        while len(lines) < 9 and process.poll() is None:
            publish(publisher)
            time.sleep(0.05)
        time.sleep(0.1)
        publisher.close()
        assert process.wait(20) == 0
        thread.join()
    assert [line.split()[1] for line in lines[:9]] == list(PLANES) * 3
    for number, name, shape, mean in map(str.split, lines):
        truth = expected(name, int(number))
        assert tuple(map(int, shape.split("x"))) == truth.shape
        assert float(mean) == pytest.approx(truth.mean(dtype=float), rel=1e-12)


def test_a_stalled_plain_reader_ties_up_few_buffers_and_gets_them_intact(stack):
    pins = Pins()
    publisher = stack.enter_context(Publisher(ANY_PORT, PLANES, pin=pins))
    socket = stack.enter_context(zmq.Context.instance().socket(zmq.SUB))
    socket.rcvhwm = 2
    socket.subscribe(b"frame")
    socket.connect(publisher.pub_endpoint)
    while not socket.poll(20):
        publish(publisher)
    for _ in range(200):
        publish(publisher)
        time.sleep(0.001)
    assert len(pins.live) < 80
    sequences = []
    while socket.poll(300):
        _, encoded, *buffers = socket.recv_multipart()
        sequences.append(cbor2.loads(encoded)["sequence"])
        for (name, plane), buffer in zip(PLANES.items(), buffers, strict=True):
            array = np.frombuffer(buffer, plane.dtype).reshape(plane.shape)
            assert np.array_equal(array, expected(name, sequences[-1]))
    assert 2 < len(sequences) < 200
