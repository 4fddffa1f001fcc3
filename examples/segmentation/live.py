"""Segment a stream of Mueller images as they come, and say how large the tumour is, and where."""

import argparse

import torch
from tissue import CLASSES
from unet import UNet

import malus


def describe(classes: torch.Tensor) -> str:
    tumour = classes == CLASSES.index("tumour")
    if not tumour.any():
        return "no tumour"
    share = tumour.sum() / (classes != CLASSES.index("background")).sum()
    row, column = tumour.nonzero().float().mean(0)
    return f"tumour in {share:.1%} of the tissue, centred at row {row:.1f}, column {column:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a file from train.py")
    parser.add_argument("endpoint", nargs="?", default="tcp://127.0.0.1:5555")
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # The pipeline needs cores too.

    model = UNet()
    model.load_state_dict(torch.load(arguments.model, weights_only=True))
    # A model that is slower than the camera gets the newest frame each time, and skips the rest.
    with malus.Subscriber(arguments.endpoint, outputs=["mueller"], timeout=30) as frames:
        for frame in frames:
            M = torch.tensor(frame["mueller"])  # A copy, as a frame is read-only.
            # One NaN, as from a glint, would spread over all that the network sees round it.
            measured = M.isfinite().all((0, 1)) & (M[0, 0] > 0)
            [classes] = model.segment(M.where(measured, torch.eye(4)[..., None, None])[None])
            unknown = f"; {(~measured).sum()} pixels not measured" if not measured.all() else ""
            print(f"frame {frame.sequence}: {describe(classes * measured)}{unknown}", flush=True)


if __name__ == "__main__":
    main()
