import functools
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest

import malus
from malus.kernels import launch
from tests.support import specimen
from tests.support.backends import activate

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create:UserWarning",
    "ignore:.*use of fork:DeprecationWarning",
)
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="this system can't fork")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_in_tensors_out(device, monkeypatch):
    if device == "cuda":
        activate("gpu", monkeypatch)
    M = torch.from_numpy(specimen.mueller((12, 20))).to(device, torch.bfloat16)
    images = M.flatten(0, 1).repeat(3, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    masks = np.random.default_rng(0).random((3, 12, 20)) < 0.5
    expected = malus.Augment("mueller", seed=0).batch(images.float().cpu().numpy(), masks)
    for labels in (masks, torch.from_numpy(masks), torch.from_numpy(masks).to(device)):
        batch = malus.Augment("mueller", seed=0).batch(images, labels)
        for name, tensor in batch.items():
            assert tensor.device.type == device
            np.testing.assert_allclose(tensor.cpu().numpy(), expected[name], atol=1e-5, strict=True)
    with pytest.raises(malus.MalusError, match="detach"):
        malus.Augment("mueller")(M.requires_grad_())


def test_raw_samples_can_be_augmented_before_or_after_they_are_collated():
    random, collate = np.random.default_rng(0), torch.utils.data.default_collate
    samples = [tuple(random.random(s) for s in ((4, 4, 6, 7), (4, 4), (4, 4))) for _ in range(4)]
    before = collate(list(map(malus.Augment("raw", seed=0), samples)))
    after = malus.Augment("raw", seed=0).batch(collate(samples))
    torch.testing.assert_close(before, after, rtol=0, atol=0)


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "augmentation.md").read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.S)), names := {})
    assert names["loss"].isfinite()


def stokes(seed):
    return malus.Augment("stokes", rotate=1, seed=seed)


def angles(augment, epochs=2, workers=2, **keywords):
    """The Augment is the loader's `collate_fn`, so that a spawned worker needs only Malus."""
    loader = torch.utils.data.DataLoader(
        np.ones((4, 3, 2, 2)), batch_size=None, collate_fn=augment, num_workers=workers, **keywords
    )
    return [sample["angle"] for _ in range(epochs) for sample in loader]


@needs_fork
@pytest.mark.parametrize("persistent", [False, True])
def test_forked_workers_never_repeat_but_a_run_does(persistent):
    def run(seed):
        augment = stokes(seed)
        keywords = {"multiprocessing_context": "fork", "persistent_workers": persistent}
        drawn = angles(augment, **keywords)
        for _ in range(2):  # As a script does that seeds torch at each epoch.
            drawn += angles(augment, 1, generator=torch.Generator().manual_seed(0), **keywords)
        return [*drawn, augment(np.ones((3, 2, 2)))["angle"]]

    first = run(0)
    assert run(0) == first
    assert len({*first, *angles(stokes(None), 1, multiprocessing_context="fork")}) == len(first) + 4


@needs_fork
@pytest.mark.parametrize(("persistent", "workers"), [(False, 1), (True, 2)])
def test_spawned_workers_draw_what_forked_ones_do(persistent, workers):
    spawned, forked = (
        angles(stokes(0), 2, workers, multiprocessing_context=method, persistent_workers=persistent)
        for method in ("spawn", "fork")
    )
    assert spawned == forked
    assert len(set(spawned)) == 8


@needs_fork
def test_an_augment_that_each_worker_makes_for_itself_does_not_repeat():
    made = []

    def augment(image):
        made.append(stokes(0))
        return made[0](image)

    assert len(set(angles(augment, multiprocessing_context="fork"))) == 8


@needs_fork
def test_workers_start_no_threads(monkeypatch):
    def kernel_threads(image):
        augment(image)
        return sum(thread.name.startswith("malus-kernel") for thread in threading.enumerate())

    # New kernels, compiled for many threads before the fork.
    monkeypatch.setenv("MALUS_THREADS", "4")
    monkeypatch.setattr(launch, "_compile", functools.cache(launch._compile.__wrapped__))
    augment, images = stokes(0), np.ones((2, 3, 700, 700), np.float32)
    assert kernel_threads(images[0]) > 0
    loader = torch.utils.data.DataLoader(
        images, None, collate_fn=kernel_threads, num_workers=2, multiprocessing_context="fork"
    )
    assert list(loader) == [0, 0]
