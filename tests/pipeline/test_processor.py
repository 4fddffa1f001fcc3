import numpy as np

import malus
from malus.acquisition.source import Capture, SourceInfo
from malus.kernels.memory import aligned_empty
from malus.pipeline.config import ProcessingSettings
from malus.pipeline.processor import Processor
from malus.storage.inputs import ReadOptions


def test_a_large_frame_of_a_round_width_is_turned_as_by_the_function():
    raw = np.random.default_rng(0).integers(1, 200, (1400, 1024), np.uint8)
    settings = ProcessingSettings(transform={"rotate": 30})
    info = SourceInfo("noise", raw.shape, raw.dtype)
    processor = Processor(settings, None, info, ReadOptions(), np.asarray)
    out = processor.empty_maps(aligned_empty)
    processor.process(Capture(0), raw, out, np.zeros(1, np.int32))
    linear = malus.demosaic(raw, ("s0", "s1", "s2"))
    for name, found in out.items():  # One map at a time is small enough to go through the cache.
        np.testing.assert_array_equal(found, malus.rotate(linear, 30, outputs=name)[name])
