"""What the soak does to a pipeline. Each deck of actions is played by a thread of its own."""

import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import count
from pathlib import Path

import malus
from tests.soak import files
from tests.soak.child import PATIENCE_S, Child

OUTPUTS = (["s0", "dolp", "aop"], ["s0", "s1", "s2"])
ANGLES = (0, 90, 30)
FAULTS = ("incomplete", "short", "missing")
VISITORS = (
    {"every_frame": True, "hold": 1},
    {"every_frame": True, "shared_memory": False, "outputs": ["dolp"], "hold": 1},
    {"hold": 4},  # More than it may borrow.
    {"shared_memory": False},
    {"plain": True},
)


class Stress:
    """The pipeline, its two lasting subscribers, and the actions. Those take a `random.Random`."""

    def __init__(self, folder, shape, publisher):
        self._folder, self._names = folder, count(1)
        self.done = Counter()
        self.failure = None
        """What a thread has run into, which ends the waits of the others."""
        self.flushed_by_adjusting = 0
        self._camera = threading.Lock()
        """A frame that goes missing beside a restart leaves no gap in the ids to be counted."""
        with ExitStack() as stack:
            self.publisher = stack.enter_context(
                self._child(
                    publisher, "publisher", folder=str(folder), shape=shape, outputs=OUTPUTS[0]
                )
            )
            self._endpoint, self._pub_endpoint = self.publisher.call("endpoints")
            self.control = malus.Control(self._endpoint, timeout=PATIENCE_S)
            # Kernels are kept for good, so have them all made before memory is first measured.
            for outputs in OUTPUTS[::-1]:
                self.control.set_outputs(outputs)
                for angle in ANGLES:
                    self.control.set_transform(rotate=angle)
            # The run starts when this one joins.
            self.every = stack.enter_context(self._reader("every-frame", every_frame=True))
            self.until(lambda: self.every.call("counts")["received"], "a first frame")
            options = {"shared_memory": False, "outputs": ["s0"]}
            self.newest = stack.enter_context(self._reader("newest", **options))
            self.until(lambda: self.newest.call("counts")["received"], "a first frame")
            self.close = stack.pop_all().close

    @property
    def decks(self):
        return {
            "camera": [self.damage, self.expose, self.damage, self.expose, self.replug],
            "subscribers": [partial(self.visit, options) for options in VISITORS],
            "settings": [self.turn, self.choose, self.turn, self.stall],
            "files": [partial(self.record, True), partial(self.record, False), self.capture],
        }

    def counts(self):
        return self.publisher.call("counts")

    def until(self, condition, what):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert not self.failure, self.failure
            assert time.monotonic() < deadline, f"waited in vain for {what}: {self.counts()}"
            time.sleep(0.03)

    def let_frames_pass(self, child, frames, key="received"):
        start = child.call("counts")[key]
        self.until(lambda: child.call("counts")[key] >= start + frames, f"frames to be {key}")

    @contextmanager
    def paused(self):
        """Yields the counts, once every frame that the camera has sent is through the pipeline."""
        with self._camera:
            self.publisher.call("pause")
            # A fetch may be under way, and `counts` waits for that.
            sent = self.counts()["sent"]["good"]

            def through():
                now = self.counts()
                return now["published"] + now["dropped"].get("busy", 0) >= sent

            self.until(through, f"{sent} frames to be published or counted as dropped")
            yield self.counts()
            self.publisher.call("resume")

    def damage(self, random):
        faults = [*FAULTS, *random.choices([*FAULTS, "good"], k=random.randrange(12))]
        random.shuffle(faults)
        with self._camera:
            self.publisher.call("inject", ["good", *faults, "good"])
            self.until(lambda: not self.counts()["faults_left"], "the faults to be sent")

    def expose(self, random):
        with self._camera:
            before = self.counts()["flushed"]
            self.control.adjust(exposure_us=100.0 * random.randint(20, 100))
            self.flushed_by_adjusting += self.counts()["flushed"] - before
            self.let_frames_pass(self.publisher, 2, "acquired")
        self.done["exposures"] += 1

    def replug(self, random):
        with self._camera:
            before = self.counts()["dropped"].get("disconnected", 0)
            self.publisher.call("unplug", random.random() < 0.5)
            self.until(
                lambda: self.counts()["dropped"].get("disconnected", 0) > before, "the unplug"
            )
            self.publisher.call("resume")
            self.let_frames_pass(self.publisher, 1, "acquired")
        self.done["unplugs"] += 1

    def visit(self, options, random):
        with self._reader(f"visitor-{next(self._names)}", **options) as visitor:
            self.let_frames_pass(visitor, 2)
            self._stall(visitor, random)
            self.done["frames checked by visitors"] += visitor.call("counts")["received"]
            if random.random() < 0.5:
                visitor.process.send_signal(signal.SIGSTOP)
                time.sleep(random.uniform(0, 0.3))
        self.done["subscribers killed"] += 1

    def stall(self, random):
        self._stall(random.choice([self.every, self.newest]), random)

    def turn(self, random):
        self.control.set_transform(rotate=random.choice(ANGLES))
        self.done["rotations"] += 1

    def choose(self, random):
        for outputs in random.sample(OUTPUTS, len(OUTPUTS)):
            self.control.set_outputs(outputs)
            self.let_frames_pass(self.every, 2)
        self.done["changes of outputs"] += 1

    def record(self, pause, random):
        maps = random.choice([[], ["s0"]])
        path = self.control.start_recording(maps)
        self.until(lambda: self.counts()["recording"]["frames"], "a recorded frame")
        self.let_frames_pass(self.publisher, random.randint(5, 60), "acquired")
        if pause:
            with self.paused() as now:
                summary = self.control.stop_recording()
            files.check_recording(summary, maps, now["taken"] + self.ahead(now))
        else:
            files.check_recording(summary := self.control.stop_recording(), maps)
        assert summary["path"] == path
        Path(path).unlink()
        self.done.update({"recordings": 1, "frames recorded": summary["frames"]})

    def capture(self, random):
        name, first = f"specimen-{next(self._names)}", self.counts()["taken"]
        summary = self.control.capture(name, average := random.randint(2, 4))
        files.check_capture(summary, name, average, first)
        Path(summary["path"]).unlink()
        self.done["captures"] += 1

    @staticmethod
    def ahead(counts):
        """How far frame ids must be past the camera's numbers, which skip what it never sent."""
        return sum(counts["dropped"].get(cause, 0) for cause in ("adjusting", "disconnected"))

    def _stall(self, child, random):
        seconds = random.uniform(0.1, 0.8)
        if random.random() < 0.5:
            child.call("nap", seconds)
        else:
            child.process.send_signal(signal.SIGSTOP)
            time.sleep(seconds)
            child.process.send_signal(signal.SIGCONT)
        self.let_frames_pass(child, 4)
        self.done["stalls"] += 1

    def _reader(self, name, **options):
        endpoint = self._pub_endpoint if options.get("plain") else self._endpoint
        return self._child("tests.soak.subscriber", name, endpoint=endpoint, **options)

    @contextmanager
    def _child(self, module, name, **arguments):
        child = Child(module, self._folder / f"{name}.log", **arguments)
        try:
            yield child
        finally:
            child.kill()
