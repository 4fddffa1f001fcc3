"""The work of Malus's array functions in plain, eager torch, as a user would write it."""

import math

import torch
from torch.nn import functional

_SONY_OFFSETS = ((1, 1), (0, 1), (0, 0), (1, 0))
"""The row and column, within a cell, of the analysers at 0, 45, 90 and 135 degrees."""


def compute_linear_maps(s0, s1, s2):
    aop = torch.rad2deg(0.5 * torch.atan2(s2, s1)).remainder(180)
    return s0, (torch.hypot(s1, s2) / s0).clamp(max=1), aop


def compute_channel_maps(i0, i45, i90, i135):
    return compute_linear_maps(0.5 * (i0 + i45 + i90 + i135), i0 - i90, i45 - i135)


def build_demosaic(shape):
    """Return Malus's default demosaicking of 8-bit frames, with NaN around clipped pixels."""
    masks = torch.zeros(1, 4, *shape, device="cuda")
    for mask, (row, column) in zip(masks[0], _SONY_OFFSETS, strict=True):
        mask[row::2, column::2] = 1
    taps = torch.tensor([0.5, 1, 0.5], device="cuda")
    bilinear = torch.outer(taps, taps).expand(4, 1, 3, 3).contiguous()
    sharpening = torch.tensor([[[[0, -5, 0], [-5, 36, -5], [0, -5, 0]]]], device="cuda") / 16

    def demosaic(mosaic):
        values = mosaic.float()[None, None]
        root_level = functional.conv2d(values.sqrt(), bilinear[:1] / 4, padding=1)
        guide = functional.conv2d(root_level, sharpening, padding=1).clamp(min=0).square()
        level = root_level.square()
        ratios = masks * ((values - guide) / level)
        channels = guide + level * functional.conv2d(ratios, bilinear, padding=1, groups=4)
        s0, dolp, aop = compute_channel_maps(*channels[0])
        is_clipped = functional.max_pool2d(values, 7, 1, 3)[0, 0] >= 255
        return s0, dolp.masked_fill(is_clipped, math.nan), aop.masked_fill(is_clipped, math.nan)

    return demosaic


def demosaic_colour(mosaic):
    """Upsample each of an RGGB mosaic's 16 planes bilinearly, then compute each colour's maps."""
    planes = functional.pixel_unshuffle(mosaic.float()[None, None], 4)
    blocks = functional.interpolate(planes, scale_factor=4, mode="bilinear")[0].unflatten(0, (4, 4))
    cells = torch.stack([blocks[:2, :2], 0.5 * (blocks[:2, 2:] + blocks[2:, :2]), blocks[2:, 2:]])
    return compute_channel_maps(*(cells[:, row, column] for row, column in _SONY_OFFSETS))


def measure_stokes(frames, inverse_analyser):
    return compute_linear_maps(*torch.einsum("sk,khw->shw", inverse_analyser, frames))


def measure_mueller_maps(intensities, inverse_a, inverse_w):
    """From (H, W, 4, 4) arrays to Lu-Chipman's diattenuation, depolarization, retardance, axis."""
    mueller = inverse_a @ intensities @ inverse_w
    m = mueller / mueller[..., :1, :1]
    d, p = m[..., :1, 1:], m[..., 1:, :1]
    diattenuation = d.norm(dim=-1, keepdim=True)
    a = (1 - diattenuation**2).clamp(min=1e-6).sqrt()
    factor = a * torch.eye(3, device=m.device) + d.mT @ d / (1 + a)
    u, singular_values, vh = torch.linalg.svd((m[..., 1:, 1:] @ factor - p @ d) / a**2)
    retarder = u @ vh
    return (
        diattenuation[..., 0, 0],
        1 - singular_values.mean(-1),
        torch.rad2deg(retarder[..., 2, 2].clamp(-1, 1).acos()),
        torch.rad2deg(0.5 * torch.atan2(-retarder[..., 0, 2], retarder[..., 1, 2])).remainder(180),
    )


def build_rotation(shape, angle_deg):
    """Return the rotation of a (4, 4, H, W) image, with its grid and matrix made beforehand."""
    (height, width), angle = shape[2:], math.radians(angle_deg)
    cos, sin, cos2, sin2 = (f(k * angle) for k in (1, 2) for f in (math.cos, math.sin))
    affine = torch.tensor([[cos, -sin * height / width, 0], [sin * width / height, cos, 0]])
    grid = functional.affine_grid(affine[None].cuda(), (1, 16, height, width), align_corners=False)
    turn = torch.block_diag(torch.eye(1), torch.tensor([[cos2, -sin2], [sin2, cos2]]), torch.eye(1))
    mixing = torch.kron(turn, turn).cuda()

    def rotate(mueller):
        moved = functional.grid_sample(mueller.flatten(0, 1)[None], grid, align_corners=False)
        return (mixing @ moved.view(16, -1)).view(shape)

    return rotate


def build_flip():
    signs = torch.tensor([1.0, 1, -1, -1], device="cuda")
    weights = torch.outer(signs, signs)[..., None, None]
    return lambda mueller: mueller.flip(-1) * weights


def compute_angle_difference(first, second):
    return (first - second + 90).remainder(180) - 90


def compute_angle_mean(angles):
    doubled = torch.deg2rad(2 * angles)
    return torch.rad2deg(0.5 * torch.atan2(doubled.sin().nansum(), doubled.cos().nansum())) % 180


def compute_angle_spread(angles, window):
    doubled = torch.deg2rad(2 * angles)
    vectors = torch.stack([doubled.cos(), doubled.sin()])
    means = functional.avg_pool2d(vectors, window, 1, window // 2, count_include_pad=False)
    return torch.rad2deg(0.5 * (-2 * torch.hypot(*means).clamp(max=1).log()).sqrt())
