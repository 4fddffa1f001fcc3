"""Read a Malus stream with a plain SUB socket. Needs pyzmq, cbor2 and numpy, but not Malus.

python read_stream.py tcp://127.0.0.1:5556      # the PUB address that `malus info` prints
"""

import sys

import cbor2
import numpy as np
import zmq

DTYPES = {"float32": "<f4", "bool": "?"}

with zmq.Context() as context, context.socket(zmq.SUB) as socket:
    socket.rcvhwm = 2  # By default, ZeroMQ would queue 1000 frames for a slow reader.
    socket.subscribe(b"")
    socket.connect(sys.argv[1])
    while True:
        kind, encoded, *buffers = socket.recv_multipart(copy=False)
        header = cbor2.loads(encoded.bytes)
        if header["version"] != 1:
            sys.exit(f"can't read stream format {header['version']}")
        if kind.bytes == b"end":
            break
        if kind.bytes != b"frame":
            continue
        for about, buffer in zip(header["arrays"], buffers, strict=True):
            array = np.frombuffer(buffer, DTYPES[about["dtype"]]).reshape(about["shape"])
            measured = array[~np.isnan(array)]  # NaN marks what wasn't measured.
            mean = measured.mean(dtype=float) if measured.size else np.nan
            print(header["sequence"], about["name"], "x".join(map(str, array.shape)), mean)
