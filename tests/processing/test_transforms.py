import numpy as np
import pytest
from scipy import ndimage

import malus
from malus.kernels import launch
from tests.support import oracle, specimen

SIZE = (61, 83)
F = np.array([1, 1, -1, -1], np.float32)
ERRORS = {"nearest": 0.06, "bilinear": 2e-3, "bicubic": 1e-4}


def outside(size, angle):
    z = specimen.own_coordinates(size, angle, scale=1)
    return (np.abs(z.real) > (size[1] - 1) / 2 + 1e-3) | (np.abs(z.imag) > (size[0] - 1) / 2 + 1e-3)


def interior(filled):
    return ~ndimage.maximum_filter(filled, 5, mode="constant", cval=True)


@pytest.mark.parametrize("interpolation", ERRORS)
def test_rotation_matches_the_turned_specimen(backend, interpolation):
    M = specimen.mueller(SIZE).astype(np.float32)
    for angle in (30, -77.3, 200, 90, 1e-3):
        turned = backend(malus.rotate, M, angle, interpolation=interpolation)
        filled = backend(malus.Transform(angle).filled, M)
        np.testing.assert_array_equal(filled, outside(SIZE, angle))
        np.testing.assert_array_equal(np.isnan(turned), np.broadcast_to(filled, M.shape))
        error = np.abs(turned - specimen.mueller(SIZE, angle)).max((0, 1))
        assert error[interior(filled)].max() < ERRORS[interpolation]
        assert error[~filled].max() < max(0.01, ERRORS[interpolation])


@pytest.mark.parametrize("size", [(1, 1), (1, 9), (3, 2), (5, 40), (40, 3), (70, 150)])
@pytest.mark.parametrize("order", [0, 1])
def test_plain_images_move_as_scipy_moves_them(backend, size, order):
    picture = np.random.default_rng(1).uniform(size=size)
    z = specimen.own_coordinates(size, 24.7, scale=1)
    points = (size[0] - 1) / 2 - z.imag, z.real + (size[1] - 1) / 2
    keywords = {"kind": "plain", "interpolation": ("nearest", "bilinear")[order], "fill": "mirror"}
    expected = ndimage.map_coordinates(picture, points, order=order, mode="mirror")
    error = np.abs(backend(malus.rotate, picture, 24.7, **keywords) - expected)
    assert (error > 3e-5).mean() <= (0 if order else 1e-3)  # Nearest may break a tie either way.
    flat = backend(
        malus.rotate, np.full(size, 3.0), 24.7, **keywords | {"interpolation": "bicubic"}
    )
    np.testing.assert_allclose(flat, 3, rtol=1e-6)


def test_flips_and_quarter_turns_move_pixels_exactly(backend):
    M = oracle.random_mueller(np.random.default_rng(2), (18, 40)).astype(np.float32)
    M[1, 2, 4, 4] = np.nan
    mirrored = M * np.outer(F, F)[..., None, None]
    across = M * np.outer([1, -1, -1, 1], [1, -1, -1, 1]).astype("f4")[..., None, None]
    for found, expected in [
        (backend(malus.flip, M, "left-right"), mirrored[..., ::-1]),
        (backend(malus.flip, M, "up-down"), mirrored[..., ::-1, :]),
        (backend(malus.rotate, M, 720), M),
        (backend(malus.rotate, M, 180, interpolation="bicubic"), M[..., ::-1, ::-1]),
        (backend(malus.rotate, M, 90, expand=True), np.rot90(across, 1, (2, 3))),
        (backend(malus.rotate, M, -90, expand=True), np.rot90(across, -1, (2, 3))),
        (backend(malus.rotate, M, 90)[..., 11:29], np.rot90(across, 1, (2, 3))[..., 11:29, :]),
        (backend(malus.flip, M[:3, 0], "up-down", kind="stokes"), mirrored[:3, 0, ::-1]),
    ]:
        np.testing.assert_array_equal(found, expected)


def test_flips_about_any_axis_and_chains_resample_once(backend):
    M = specimen.mueller(SIZE).astype(np.float32)
    for transform, truth in [
        (malus.Transform().flip(25), (0, 25)),
        (malus.Transform().flip("left-right").rotate(40), (40, 90)),
        (malus.Transform().rotate(40).flip(10), (0, -10)),
        (malus.Transform().flip(5).flip(20), (30, None)),
    ]:
        error = np.abs(backend(transform.apply, M) - specimen.mueller(SIZE, *truth))
        assert np.nanmax(error) < ERRORS["bilinear"]


def test_group_laws():
    random, M = np.random.default_rng(3), specimen.mueller(SIZE)
    for a, b, axis in random.uniform(-360, 360, (10, 3)):
        first, rotate, flip = malus.Transform().flip(axis).rotate(a), malus.rotate, malus.flip
        for left, right in [
            (rotate(rotate(M, a), b), rotate(M, a + b)),
            (flip(flip(M, axis), axis), M),
            (flip(rotate(M, a), axis), rotate(flip(M, axis), -a)),
            (first.inverse().apply(first.apply(M)), M),
            (first.rotate(b).apply(M), rotate(first.apply(M), b)),
        ]:
            assert np.nanmax(np.abs(left - right)) < 3 * ERRORS["bilinear"]
        there_and_back = malus.Transform().rotate(a).flip(axis).flip(axis).rotate(-a)
        np.testing.assert_array_equal(there_and_back.apply(M), M.astype(np.float32))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_admissibility_is_kept(backend, interpolation):
    M = oracle.random_mueller(np.random.default_rng(4), (40, 50), (0, 0)).astype(np.float32)
    moved = backend(
        malus.Transform(33, mirrored=True).apply, M, interpolation=interpolation, fill="mirror"
    )
    assert oracle.decompose(moved)["admissible"].all()


@pytest.mark.parametrize("n", [3, 4])
def test_stokes_images_turn_with_the_specimen(backend, n):
    S = specimen.mueller(SIZE)[:n, 0]  # What it makes of unpolarized light.
    turned = backend(malus.rotate, S, 50, kind="stokes", fill="identity")
    expected = np.where(
        outside(SIZE, 50), np.eye(n)[0, :, None, None], specimen.mueller(SIZE, 50)[:n, 0]
    )
    np.testing.assert_allclose(turned, expected, atol=ERRORS["bilinear"])


def test_fills(backend):
    M, filled = specimen.mueller(SIZE).astype(np.float32), outside(SIZE, 30)
    assert (oracle.stack(backend(malus.rotate, M, 30, fill="identity"))[filled] == np.eye(4)).all()
    assert (backend(malus.rotate, M, 30, fill=-7)[..., filled] == -7).all()

    # The mirrored border is that of a larger specimen, made of flipped copies.
    sign = np.outer(F, F)[..., None, None]
    wide = np.concatenate([sign * M[..., :0:-1], M, sign * M[..., -2::-1]], axis=3)
    large = np.concatenate([sign * wide[:, :, :0:-1], wide, sign * wide[:, :, -2::-1]], axis=2)
    expected = malus.rotate(large, 30.01, interpolation="nearest")[..., 60:-60, 82:-82]
    found = backend(malus.rotate, M, 30.01, interpolation="nearest", fill="mirror")
    off_the_seams = np.abs(found - expected).max((0, 1)) < 1e-5
    assert off_the_seams[filled].mean() > 0.93
    assert off_the_seams[~filled].all()


def test_expand_keeps_the_corners():
    M = specimen.mueller(SIZE)
    turned = malus.rotate(M, 30, expand=True)
    assert turned.shape == (4, 4, 95, 103)
    assert np.isfinite(turned[0, 0]).sum() == pytest.approx(60 * 82, rel=0.005)
    truth = specimen.mueller((95, 103), 30, scale=min(SIZE) / 2)
    assert np.nanmax(np.abs(turned - truth)) < ERRORS["bilinear"]


@pytest.mark.parametrize(("dtype", "ignore"), [("u1", 255), ("i8", -1), ("?", False)])
def test_labels_move_with_the_image(backend, dtype, ignore):
    labels = np.random.default_rng(5).integers(0, 100, SIZE).astype(dtype)
    for transform in (
        malus.Transform(31),
        malus.Transform(90),
        malus.Transform().flip("left-right"),
    ):
        for fill in (None, "mirror"):
            moved = backend(transform.apply, labels, kind="labels", fill=fill)
            picture = transform.apply(
                labels * 1.0, kind="plain", interpolation="nearest", fill=fill
            )
            assert moved.dtype == labels.dtype
            np.testing.assert_array_equal(moved, np.where(np.isnan(picture), ignore, picture))


@pytest.mark.parametrize("fill", ["nan", "identity", "mirror"])
@pytest.mark.parametrize("per_pixel", [False, True])
def test_a_raw_triple_measures_the_moved_matrix(backend, per_pixel, fill):
    A, W = oracle.polarimeter(np.random.default_rng(6), 5, 4, SIZE if per_pixel else ())
    M = specimen.mueller(SIZE)
    B, keywords = oracle.intensities(A, M, W), {"interpolation": "nearest", "fill": fill}
    for transform in (
        malus.Transform(35),
        malus.Transform().flip(20),
        malus.Transform().flip("up-down"),
    ):
        B2, A2, W2 = backend(transform.apply, (B, A, W), **keywords)
        np.testing.assert_allclose(
            oracle.intensities(A2, transform.apply(M, **keywords), W2), B2, atol=1e-5
        )
        assert np.isin(B2[..., ~transform.filled(M)], B.astype(np.float32)).all()


def test_raw_pairs_with_interpolation_and_out():
    A, W = oracle.polarimeter(np.random.default_rng(7), 20, 20)
    B = np.einsum("ki,ijyx,jk->kyx", A, specimen.mueller(SIZE), W)
    out = malus.rotate((B, A, W), 5)
    B2, A2, W2 = malus.rotate((B, A, W), 40, out=out)
    assert B2 is out[0]
    found = malus.Calibration.paired(A2, W2).measure(B2, "mueller")["mueller"]
    assert np.nanmax(np.abs(found - specimen.mueller(SIZE, 40))) < ERRORS["bilinear"]


def test_a_clipped_raw_value_is_not_blended_away():
    A, W = oracle.polarimeter(np.random.default_rng(8))
    B = np.full((4, 4, 21, 21), 100, np.uint8)
    B[1, 2, 10, 10] = 255
    moved = malus.rotate((B, A, W), 20)[0][..., 5:-5, 5:-5]
    assert 1 <= np.isnan(moved).sum() <= 9
    np.testing.assert_allclose(moved[~np.isnan(moved)], 100, rtol=1e-6)


@pytest.mark.parametrize(
    "names",
    [("s0", "dolp", "aop"), ("s0", "s1", "s2", "aop"), ("i0", "i45", "i90", "i135", "dolp", "aop")],
)
def test_dofp_results(backend, names):
    def truth(angle):
        z = specimen.own_coordinates(SIZE, angle)
        s0, dolp, aop = 1 + 0.2 * z.real, 0.5 + 0.2 * z.imag, (30 * z.real + angle) % 180
        i = oracle.malus_law(s0, dolp, aop)
        maps = {"s0": s0, "s1": i[0] - i[90], "s2": i[45] - i[135], "dolp": dolp, "aop": aop}
        return maps | {f"i{a}": values for a, values in i.items()}

    maps = {name: truth(0)[name] for name in names}
    turned = backend(malus.rotate, maps, 25)
    assert list(turned) == list(names)
    oracle.assert_maps_close(turned, truth(25), ~outside(SIZE, 25), fraction=1e-3)
    assert all(np.isnan(values[outside(SIZE, 25)]).all() for values in turned.values())


@pytest.mark.parametrize("flag", ["saturated", "dolp", "aop"])
def test_clipped_dofp_pixels_stay_unknown_and_channels_swap(backend, flag):
    mosaic = np.random.default_rng(9).integers(50, 200, (31, 31), np.uint8)
    mosaic[15, 15] = 255
    maps = malus.demosaic(mosaic, ("i0", "i45", "i90", "i135", flag))
    turned = backend(malus.rotate, maps, 30, outputs=("s0", "dolp"), fill="mirror")
    assert np.isfinite(turned["s0"]).all()
    assert 45 <= np.isnan(turned["dolp"]).sum() <= 77
    flipped = backend(malus.flip, maps, "up-down")
    for name, source in {"i0": "i0", "i45": "i135", "i90": "i90"}.items():
        np.testing.assert_allclose(flipped[name], maps[source][::-1], rtol=1e-5, atol=1e-6)


def test_maps_keep_the_thresholds_that_they_were_computed_with():
    random = np.random.default_rng(10)
    dim = malus.demosaic(random.uniform(1, 9, (9, 20)), ("s0", "s1", "s2", "aop"), min_signal=50)
    assert np.isnan(malus.flip(malus.flip(dim, "up-down"), "left-right")["aop"]).all()
    M = np.eye(4)[..., None, None] + 0.005 * random.normal(size=(4, 4, 9, 20))
    assert malus.flip(malus.decompose(M, ("mueller", "admissible"), tolerance=0.03), "up-down")[
        "admissible"
    ].all()
    assert np.isnan(
        malus.rotate(malus.decompose(M, ("mueller", "fast_axis"), min_signal=2), 9)["fast_axis"]
    ).all()


def test_labels_one_pixel_high_are_mirrored():
    assert (malus.rotate(np.ones((1, 9), int), 30, kind="labels", fill="mirror") == 1).all()


def test_mueller_results_are_derived_anew(backend):
    maps = malus.decompose(specimen.mueller(SIZE), ("mueller", "intensity", "slow_axis"))
    expected = oracle.decompose(specimen.mueller(SIZE, 70))
    turned = backend(malus.rotate, maps, 70)
    oracle.assert_maps_close(turned, expected, ~outside(SIZE, 70), fraction=ERRORS["bilinear"])


def test_turning_in_place_and_new_angles_without_compiling(backend):
    M = specimen.mueller(SIZE).astype(np.float32)
    expected, sent = malus.rotate(M, 12), backend.send(M.copy())
    assert malus.rotate(sent, 12, out=sent) is sent
    np.testing.assert_array_equal(backend.fetch(sent), expected)
    compiled = launch._compile.cache_info().misses
    for angle in (1, 2.5, 300):
        malus.rotate(sent, angle)
    assert launch._compile.cache_info().misses == compiled


def test_the_papers_comparison_of_rotations():
    from benchmarks.rotation_error import azimuth_errors

    errors = azimuth_errors((96, 96))
    assert errors["spatial only"] > 40
    assert errors["polar-aware"] < errors["angle offset"] < 10
    assert errors["polar-aware"] < 1.5


@pytest.mark.parametrize(
    ("image", "keywords", "message"),
    [
        (np.zeros((9, 9, 4, 4)), {}, "np.moveaxis"),
        (np.zeros((9, 9, 3)), {"kind": "stokes"}, r"np.moveaxis\(S, 2, 0\)"),
        (np.zeros((3, 9, 9)), {}, "kind='stokes'"),
        (np.zeros((9, 9)), {}, "kind='plain'"),
        (np.zeros((4, 4, 9, 9)), {"fill": "miror"}, "Did you mean 'mirror'"),
        (np.zeros((4, 4, 9, 9)), {"interpolation": "cubic"}, "bicubic"),
        (np.zeros((4, 4, 9, 9)), {"angle": np.nan}, "finite"),
        (np.zeros((9, 9), "u1"), {"kind": "labels", "fill": -1}, "doesn't fit"),
        (np.zeros((4, 4, 9, 9)), {"expnd": True}, "Did you mean 'expand'"),
        (np.zeros((4, 4, 9, 9)), {"fill": np.eye(4)}, "unknown fill"),
        (np.zeros((9, 9), bool), {"kind": "plain"}, "'labels'"),
        (
            dict.fromkeys(("i0", "i45", "i90", "i135"), np.ones((9, 9))),
            {"outputs": "aop"},
            "include saturated",
        ),
        ({"aop": np.zeros((9, 9))}, {}, "s0, dolp and aop"),
        ({"fast_axis": np.zeros((9, 9))}, {}, "Include mueller"),
        ((np.zeros((4, 4, 9, 9)), np.eye(5, 4), np.eye(4)), {}, "B has shape"),
    ],
)
def test_mistakes_are_named(image, keywords, message):
    with pytest.raises(malus.MalusError, match=message):
        malus.rotate(image, **{"angle": 10} | keywords)
