"""Trains a network on four-angle scenes, in a run that can be interrupted and repeated."""

import hashlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from malus.errors import DeviceError, FileError, InputError, unknown
from malus.learn.export import exported, load_parameters
from malus.learn.forknet import ForkNet, PublishedForkNet
from malus.learn.layers import Network
from malus.learn.learned import Learned
from malus.learn.optimiser import Soap
from malus.learn.patches import Patches
from malus.learn.scenes import Scene, find_scenes, read_scene, sampled
from malus.learn.scores import Scores, maps_of, mean_scores, score
from malus.optics.mosaic import SONY, Layout
from malus.processing.models import PUBLISHED, model_path, trained_layout
from malus.storage.atomic import atomic_write, check_destination
from malus.storage.stored import reading

NETWORKS = {"learned": Learned, "forknet": ForkNet, PUBLISHED: PublishedForkNet}
_BATCH, _VALIDATIONS, _VALIDATION_SIDE = 16, 10, 512
_WARM_UP_STEPS, _DECAY_SHARE, _FINE_TUNING_RATE = 100, 0.7, 0.1
_SAVE_EVERY_S = 20.0


class Plan(NamedTuple):
    network: str
    steps: int
    seed: int = 0
    layout: Layout = SONY
    start: str | None = None
    """The model to fine-tune: the name of one that is shipped, or a file."""


class Training:
    """Call `advance` until `step` reaches the plan's steps, and then `finish`.

    It goes on from the checkpoint beside the output, if an interrupted run has left one.
    """

    def __init__(
        self,
        folder: Path,
        output: Path,
        plan: Plan,
        say: Callable[[str], None],
        device: str = "auto",
        overwrite: bool = False,
    ) -> None:
        if output.suffix.lower() != ".onnx":
            raise FileError(f"{output}: the name of a model must end in .onnx.")
        check_destination(output, overwrite)
        self._output, self._plan, self._say, self._overwrite = output, plan, say, overwrite
        self._checkpoint = output.with_name(f"{output.name}.checkpoint")
        self._device = _device(device)
        if plan.network not in NETWORKS:
            raise InputError(unknown("network", plan.network, NETWORKS))
        torch.manual_seed(plan.seed)
        self._network: Network = NETWORKS[plan.network](trained_layout(plan.layout))
        if plan.start:
            load_parameters(self._network, plan.network, model_path(plan.start, plan.layout))
        self._network.to(self._device)
        self._optimiser = Soap(list(self._network.parameters()))

        paths = find_scenes(folder)
        if len(paths) < 2:
            raise FileError(f"{folder}: has one scene. Training needs another, to validate on.")
        scenes, digest = [read_scene(path) for path in paths], hashlib.sha256(repr(plan).encode())
        for scene in scenes:
            digest.update(scene.data)
        self._fingerprint = digest.hexdigest()
        held = range(min(2, len(paths) - 1), len(paths), 5)
        self._validation = [_centre(scenes[i]) for i in held]
        say(f"On {self._device}. Validating on {', '.join(paths[i].name for i in held)}.")
        rest = [scene for i, scene in enumerate(scenes) if i not in held]
        self._patches = Patches(rest, self._network.patch, plan.seed, plan.steps * _BATCH)

        self.step, self._saved_at = 0, time.monotonic()
        self._best: dict[str, Any] = {}
        if self._checkpoint.exists():
            self._resume()
        elif plan.start:  # So that fine-tuning can't leave a model worse than it was.
            self._validate()

    def advance(self) -> None:
        step, steps = self.step + 1, self._plan.steps
        truth = torch.from_numpy(self._patches.batch(step, _BATCH)).to(self._device)
        with torch.autocast(self._device.type, torch.bfloat16, _has_bfloat16(self._device)):
            loss = self._network.loss(sampled(truth, self._network.layout)[:, None], truth)
        loss.backward()
        if not torch.nn.utils.clip_grad_norm_(self._network.parameters(), 1.0).isfinite():
            raise InputError(f"training diverged at step {step}. Try another --seed")
        share = min(step / _WARM_UP_STEPS, 1, (steps + 1 - step) / (_DECAY_SHARE * steps))
        share *= _FINE_TUNING_RATE if self._plan.start else 1
        self._optimiser.step(step, self._network.rate * share)
        self.step = step
        if step * _VALIDATIONS // steps > (step - 1) * _VALIDATIONS // steps:
            self._validate()
        if time.monotonic() > self._saved_at + _SAVE_EVERY_S:
            self.save()

    def save(self) -> None:
        state = {
            "fingerprint": self._fingerprint,
            "step": self.step,
            "best": self._best,
            "network": self._network.state_dict(),
            "optimiser": self._optimiser.state,
        }
        with atomic_write(self._checkpoint, overwrite=True) as path, path.open("wb") as file:
            torch.save(state, file)
        self._saved_at = time.monotonic()

    def finish(self) -> None:
        """Export the network as it was when it did best on the validation scenes."""
        self.save()
        self._network.load_state_dict(self._best["network"])
        facts = {"steps": self._plan.steps, "seed": self._plan.seed}
        with atomic_write(self._output, self._overwrite) as path:
            path.write_bytes(exported(self._network.cpu(), self._plan.network, facts))
        self._checkpoint.unlink()
        best = Scores(*self._best["scores"])
        self._say(f"Wrote {self._output}, from step {self._best['step']}: {best}")

    def _resume(self) -> None:
        with reading(self._checkpoint):
            state = torch.load(self._checkpoint, self._device, weights_only=True)
            same = state["fingerprint"] == self._fingerprint
        if not same:
            raise FileError(
                f"{self._checkpoint}: is from a run with other scenes or options. "
                "Repeat that command to finish it, or delete this file."
            )
        self._network.load_state_dict(state["network"])
        self._optimiser.state, self.step = state["optimiser"], state["step"]
        self._best = state["best"]
        self._say(f"Going on from step {self.step}.")

    def _validate(self) -> None:
        each = []
        for scene in self._validation:
            mosaic = torch.from_numpy(sampled(scene, self._network.layout)).to(self._device)[
                None, None
            ]
            margin = self._network.reach
            with torch.no_grad():
                wide = self._network.images(
                    torch.nn.functional.pad(mosaic, [margin] * 4, "reflect")
                )
            images = wide[0, :, margin:-margin, margin:-margin].cpu().numpy()
            each.append(score(maps_of(images), maps_of(scene)))
        scores = mean_scores(each)
        self._say(f"step {self.step}: {scores}")
        if not self._best or sum(scores[:2]) > sum(self._best["scores"][:2]):
            weights = {name: w.clone() for name, w in self._network.state_dict().items()}
            self._best = {"step": self.step, "scores": list(scores), "network": weights}


def _centre(scene: Scene) -> Scene:
    sides = [min(side // 2 * 2, _VALIDATION_SIDE) for side in scene.shape[1:]]
    top, left = np.subtract(scene.shape[1:], sides) // 2
    return scene[:, top : top + sides[0], left : left + sides[1]].copy()


def _device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise DeviceError("torch finds no GPU. Install its CUDA build, or pass --device cpu")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    # Its default, TF32, has too few bits for a mosaic's detail.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.deterministic = False, True
    return torch.device("cuda")


def _has_bfloat16(device: torch.device) -> bool:
    """In hardware, where it doubles the speed."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))
