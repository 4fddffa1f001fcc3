"""Frames a second from one process to another: Malus beside imagezmq, with no frame lost.

    python benchmarks/transport.py [--seconds 1.5] [--rounds 3]

The sender stamps each frame's number on every 4 kB page, and the receiver checks each stamp.
imagezmq runs in its default request-reply mode, its only lossless one, and sends a frame as one
array. Each figure is the median of the rounds, which alternate between the contenders.
"""

import argparse
import math
import multiprocessing
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import imagezmq
import numpy as np
import zmq

from malus.stream.publisher import Publisher
from malus.stream.subscriber import Subscriber
from malus.stream.wire import FrameInfo, Plane

ANY_PORT = "tcp://127.0.0.1:*"
PAGE = 1024
WARM_UP_S = 2.0
CASES = [
    # name, planes x height x width, the least ratio to imagezmq on one host and over TCP
    ("60 MB", (3, 2048, 2448), {"same host": 10, "TCP": 2}),
    ("5 MB", (1, 1024, 1224), {"same host": 1, "TCP": 1}),
    ("64 kB", (1, 128, 128), {"same host": 1, "TCP": 1}),
]


def stamps(array):
    return array.reshape(-1)[::PAGE]


def count(frames, seconds):
    """The rate of `frames`, each of them a list of arrays, after a warm-up."""
    start, first = time.perf_counter() + WARM_UP_S, None
    for number, arrays in enumerate(frames):
        if not all((stamps(array) == number).all() for array in arrays):
            raise RuntimeError(f"frame {number} was lost or damaged")
        now = time.perf_counter()
        if first is None and now > start:
            start, first = now, number
        elif now > start + seconds:
            return (number - first) / (now - start)
    raise RuntimeError("the sender stopped")


def send_imagezmq(shape, endpoint):
    sender, image = imagezmq.ImageSender(endpoint), np.ones(shape, np.float32)
    for number in range(2**24):
        stamps(image)[:] = number
        sender.send_image("frame", image)


def send_malus(shape, pipe):
    planes = {f"plane{n}": Plane(shape[1:], np.float32) for n in range(shape[0])}
    ahead = max(2**19 // math.prod(shape), 1)  # Frames to queue: 2 MB, or else one.
    with Publisher(ANY_PORT, planes) as publisher:
        pipe.send(publisher.endpoint)
        while not publisher.subscribers:
            time.sleep(0.01)
        for number in range(2**24):
            while publisher.backlog >= ahead:
                time.sleep(0.0005)
            draft = publisher.reserve()
            for array in draft.arrays.values():
                stamps(array)[:] = number
            publisher.publish(draft, FrameInfo(frame_id=number, arrival_ns=time.time_ns()))


def receive_imagezmq(shape, seconds, start):
    with imagezmq.ImageHub(ANY_PORT) as hub:
        start(send_imagezmq, shape, hub.zmq_socket.getsockopt_string(zmq.LAST_ENDPOINT))
        hub.zmq_socket.linger = 0

        def frames():
            while True:
                _, image = hub.recv_image()
                hub.send_reply()
                yield [image]

        return count(frames(), seconds)


def receive_malus(shape, seconds, start, shared):
    ours, theirs = multiprocessing.Pipe()
    start(send_malus, shape, theirs)
    with Subscriber(ours.recv(), timeout=30, every_frame=True, shared_memory=shared) as frames:
        return count((frame.values() for frame in frames), seconds)


def measure(contender, shape, seconds):
    """Runs in a fresh process, so that no contender inherits another's heap."""
    senders = []

    def start(target, *arguments):
        senders.append(multiprocessing.Process(target=target, args=arguments))
        senders[0].start()

    try:
        if contender == "imagezmq":
            return receive_imagezmq(shape, seconds, start)
        return receive_malus(shape, seconds, start, shared=contender == "same host")
    finally:
        for sender in senders:
            sender.kill()
            sender.join()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seconds", type=float, default=1.5, help="length of each measurement")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print(f"{'frame':8}{'route':11}{'Malus fps':>10}{'imagezmq':>10}{'ratio':>8}{'target':>8}")
    missed = False
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name, shape, targets in CASES:
            rates = {contender: [] for contender in ("imagezmq", *targets)}
            for _ in range(options.rounds):
                for contender, seen in rates.items():
                    seen.append(pool.submit(measure, contender, shape, options.seconds).result())
            theirs = statistics.median(rates["imagezmq"])
            for route, target in targets.items():
                ours = statistics.median(rates[route])
                short = ours < target * theirs
                missed |= short
                figures = f"{ours:10.0f}{theirs:10.0f}{ours / theirs:7.1f}x{target:7}x"
                print(f"{name:8}{route:11}{figures}{'  MISSED' * short}", flush=True)
    return int(missed)


if __name__ == "__main__":
    multiprocessing.set_start_method("spawn")
    sys.exit(main())
