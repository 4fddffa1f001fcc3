"""The soak: rounds of stress, and after each a rest in which everything must add up."""

import random
import shutil
import threading
import time
import traceback
from contextlib import closing

from tests.soak.stress import ANGLES, FAULTS, OUTPUTS, Stress

FIVE_MEGAPIXELS = (2048, 2448)
ALLOWED = {"resident MB": 150, "allocated MB": 8, "objects": 3000}
"""Growth since the first rest, however long the run. Threads and other handles may not grow."""
_OBJECTS_PER_SUMMARY = 8
"""A run keeps one for each of its recordings."""
_LONGEST_ROUND_S = 30
_SETTLING_S = 3
_TRIES = 4
_FREE_FRAMES = 1000
"""Room on the disk for one recording at a time."""


class Soak:
    """`run` raises AssertionError at the first thing that is wrong."""

    def __init__(self, folder, seed, shape=FIVE_MEGAPIXELS, publisher="tests.soak.publisher"):
        self._folder, self._seed, self._shape, self._publisher = folder, seed, shape, publisher
        self._usage = []

    def run(self, seconds, report=lambda line: None):
        """Returns a summary. There are at least two rounds, each with every action in it."""
        needed = _FREE_FRAMES * self._shape[0] * self._shape[1]
        assert shutil.disk_usage(self._folder).free > needed, f"needs {needed / 1e9:.0f} GB of disk"
        start = time.monotonic()
        with closing(Stress(self._folder, self._shape, self._publisher)) as stress:
            self._stress, overhead = stress, 0
            while (left := start + seconds - time.monotonic()) > overhead or len(self._usage) < 2:
                began, length = time.monotonic(), min(left - overhead, _LONGEST_ROUND_S)
                length = max(length, 0) if self._usage else 0
                self._round(began + length)
                self._rest()
                overhead = time.monotonic() - began - length
                report(
                    f"{time.monotonic() - start:5.0f} s: {_figures(self._usage[-1]['publisher'])}"
                )
            with stress.paused() as last:
                self._check_counts(last)
                readers = [child.call("counts") for child in (stress.every, stress.newest)]
                final = stress.publisher.call("close")
                assert final["dropped"] == last["dropped"], (last, final)
            assert not list(self._folder.glob("recordings/*")), "a file was left behind"
        return self._summary(final, readers, time.monotonic() - start)

    def _round(self, deadline):
        stress = self._stress

        def play(name, deck):
            draw = random.Random(f"{self._seed} {name} {len(self._usage)}")
            try:
                actions = draw.sample(deck, len(deck))
                while not stress.failure and (actions or time.monotonic() < deadline):
                    (actions.pop() if actions else draw.choice(deck))(draw)
                    time.sleep(draw.uniform(0, 0.5 if actions else 3))
            except BaseException:
                stress.failure = stress.failure or traceback.format_exc()

        threads = [threading.Thread(target=play, args=d, daemon=True) for d in stress.decks.items()]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert not stress.failure, stress.failure

    def _rest(self):
        stress = self._stress
        stress.control.set_outputs(OUTPUTS[0])
        stress.until(lambda: stress.counts()["subscribers"] == 2, "the killed to be forgotten")
        # What is merely slow to be freed is gone at a later try, and a leak is not.
        for _ in range(_TRIES):
            usage = self._measure()
            if not (growth := self._growth(usage)):
                break
        assert not growth, f"leak: {'; '.join(growth)}"
        self._usage.append(usage)

    def _measure(self):
        stress = self._stress
        for angle in (ANGLES[-1], 0):  # A transform keeps a buffer that depends on its outputs.
            stress.control.set_transform(rotate=angle)
            stress.let_frames_pass(stress.publisher, 5, "published")
        stress.let_frames_pass(stress.newest, 3)  # Its buffers are made anew with the outputs.
        children = {
            "publisher": stress.publisher,
            "every-frame subscriber": stress.every,
            "newest-frame subscriber": stress.newest,
        }
        with stress.paused() as now:
            self._check_counts(now)
            deadline, usage = time.monotonic() + _SETTLING_S, None
            while usage is None or (self._growth(usage) and time.monotonic() < deadline):
                time.sleep(0.6)  # For the next ping, on which the publisher tidies up.
                usage = {name: child.call("usage") for name, child in children.items()}
        return usage

    def _growth(self, usage):
        growth = []
        for name, first in self._usage[0].items() if self._usage else ():
            most = {key: value + ALLOWED.get(key, 0) for key, value in first.items()}
            most["objects"] += _OBJECTS_PER_SUMMARY * self._stress.done["recordings"]
            for key in ("shared MB", "shared handles"):
                # A pool keeps the few buffers that are in use on top of its 16 or more free ones.
                # A subscriber maps whichever of them it was lent, up to the pool's largest size.
                most[key] = self._usage[0]["publisher"][key] * (1.2 if name == "publisher" else 2)
            now = usage[name]
            growth += [f"{name}'s {k}: {first[k]:g} to {now[k]:g}" for k in now if now[k] > most[k]]
        return growth

    def _check_counts(self, now):
        stress, dropped = self._stress, dict(now["dropped"])
        busy, away = dropped.pop("busy", 0), dropped.pop("disconnected", 0)
        expected = {fault: now["sent"].get(fault, 0) for fault in FAULTS}
        expected["adjusting"] = stress.flushed_by_adjusting
        assert dropped == {k: n for k, n in expected.items() if n}, f"miscount: {expected}, {now}"
        assert now["sent"]["good"] == now["acquired"] == now["published"] + busy, f"miscount: {now}"
        assert away >= stress.done["unplugs"], f"miscount: {now}"
        for child in (stress.every, stress.newest):
            stress.until(
                lambda child=child: child.call("counts")["sequence"] == now["published"] - 1,
                "the last frame to arrive",
            )
            assert child.call("counts")["ahead"] == stress.ahead(now), f"miscount of ids: {now}"
        every = stress.every.call("counts")
        assert every["received"] + every["skipped"] == now["published"], f"miscount: {every}, {now}"
        # The publisher's count is of the killed subscribers too.
        stress.until(
            lambda: every["skipped"] <= stress.counts()["undelivered"]["overflow"],
            f"{every['skipped']} skipped frames to be counted",
        )

    def _summary(self, final, readers, seconds):
        (height, width), (every, newest) = self._shape, readers
        sent = sum(final["sent"].values()) + self._stress.flushed_by_adjusting
        away, published = final["dropped"].pop("disconnected"), final["published"]
        lines = [
            f"Passed: {seconds / 60:.1f} minutes at {width}x{height}, seed {self._seed}.",
            f"camera: {sent} frames ({sent / seconds:.0f} a second) = {published} published"
            f" ({published / seconds:.0f} a second) + dropped: {_figures(final['dropped'])}."
            f" While it was unplugged, an estimated {away} more.",
            f"every-frame subscriber: {published} = {every['received']} checked +"
            f" {every['skipped']} skipped. Newest-frame subscriber: {newest['received']} checked."
            " None was torn.",
            f"stress: {_figures(self._stress.done)}.",
            f"at the first and the last of {len(self._usage)} rests:",
        ]
        for name, first in self._usage[0].items():
            last = self._usage[-1][name]
            lines.append(
                f"  {name}: " + ", ".join(f"{k} {first[k]:.0f}/{last[k]:.0f}" for k in first)
            )
        return "\n".join(lines)


def _figures(counts):
    return ", ".join(f"{value:.0f} {name}" for name, value in sorted(counts.items()))
