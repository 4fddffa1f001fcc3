"""Train a U-Net on simulated tissue with four kinds of augmentation, and score it."""

import argparse

import numpy as np
import tissue
import torch
from unet import UNet, normalized

import malus

TRAINING, TEST = range(8), range(100, 116)
TURNS = {
    "as mounted": (0,),
    "15 to 45": (-45, -30, -15, 15, 30, 45),
    "60 to 90": (-75, -60, 60, 75, 90),
}
BATCH = 4


def none(M, labels, augment):
    return normalized(M), labels.long()


def noise(M, labels, augment):
    x, chosen = normalized(M), torch.rand(len(M), 1, 1, 1) < 0.5
    return x + chosen * 0.1 * torch.randn_like(x), labels.long()


def spatial_only(M, labels, augment):
    """The same draws, but moved as an ordinary picture is: the axes in it don't turn."""
    batch = augment.batch(M, labels)
    for i, valid in enumerate(batch["valid"]):
        transform = malus.Transform(batch["angle"][i].item(), batch["mirrored"][i].item())
        batch["image"][i] = transform.apply(M[i], kind="plain").where(valid, batch["image"][i])
    return normalized(batch["image"]), batch["labels"]


def polar_aware(M, labels, augment):
    batch = augment.batch(M, labels)
    return normalized(batch["image"]), batch["labels"]


def train(M, labels, prepare, seed: int, steps: int) -> UNet:
    torch.manual_seed(seed)
    model, augment = UNet(), malus.Augment("mueller", seed=seed)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for chosen in [torch.randperm(len(M))[:BATCH] for _ in range(steps)]:
        x, target = prepare(M[chosen], labels[chosen], augment)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), target).backward()  # It ignores -100.
        optimizer.step()
        schedule.step()
    return model


def dice_and_iou(found: torch.Tensor, truth: torch.Tensor) -> tuple[float, float]:
    """Over all pixels, as the mean of the three kinds of tissue."""
    pairs = [(found == c, truth == c) for c in range(1, len(tissue.CLASSES))]
    iou = np.array([((a & b).sum() / (a | b).sum()).item() for a, b in pairs])
    return (2 * iou / (1 + iou)).mean(), iou.mean()


def dataset(numbers: range, angles: tuple[float, ...]) -> list[torch.Tensor]:
    return [torch.from_numpy(array) for array in tissue.measured(numbers, angles)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="where to save the first polar-aware model")
    parser.add_argument("--steps", type=int, default=1000)
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    training = dataset(TRAINING, (0,))
    tests = [dataset(TEST, angles) for angles in TURNS.values()]
    print(
        "Simulated tissue, turned by so many degrees: mean +- standard deviation of three seeds\n"
    )
    print("| augmentation |", *(f"{turn}: Dice | IoU |" for turn in TURNS))
    print("|---" * (1 + 2 * len(TURNS)) + "|")
    for prepare in (none, noise, spatial_only, polar_aware):
        models = [train(*training, prepare, seed, arguments.steps) for seed in range(3)]
        scores = [[dice_and_iou(m.segment(M), truth) for M, truth in tests] for m in models]
        columns = np.reshape(scores, (len(models), -1)).T
        cells = (f"{column.mean():.3f} +- {column.std(ddof=1):.3f} |" for column in columns)
        print(f"| {prepare.__name__.replace('_', '-')} |", *cells, flush=True)
    torch.save(models[0].state_dict(), arguments.model)


if __name__ == "__main__":
    main()
