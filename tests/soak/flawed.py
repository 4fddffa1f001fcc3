"""The publisher with a flaw planted in it: the one that its folder is named after."""

import os
from pathlib import Path

from malus.pipeline.live import Pipeline
from malus.stream.publisher import Publisher
from tests.soak.child import serve
from tests.soak.publisher import Station


class Flawed(Station):
    def __init__(self, folder, **arguments):
        getattr(self, Path(folder).name)()
        super().__init__(folder, **arguments)

    def leak(self):
        """Objects and handles are kept, more with each frame."""
        kept = []

        def keep(*_):
            kept.append([bytes(100) for _ in range(200)])
            if len(kept) % 20 == 0:
                os.dup(0)

        _before(Publisher, "publish", keep)

    def tear(self):
        """One pixel of each plane comes from the frame before, now and then."""
        last = {}

        def mix(_, draft, info, raw):
            for name, plane in draft.arrays.items():
                pixel = plane[30, 50]
                if info.frame_id % 10 == 0:
                    plane[30, 50] = last.get(name, pixel)
                last[name] = pixel

        _before(Publisher, "publish", mix)

    def miscount(self):
        """One frame too many is counted as dropped."""

        def add_one(pipeline, scratch):
            pipeline._busy += 1

        _before(Pipeline, "_await_start", add_one)


def _before(kind, name, action):
    method = getattr(kind, name)
    setattr(kind, name, lambda *arguments: (action(*arguments), method(*arguments))[1])


if __name__ == "__main__":
    serve(Flawed)
