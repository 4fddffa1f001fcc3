import copy
import pickle
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage, stats

import malus
from tests.support import oracle, specimen
from tests.support.backends import activate

SIZE = (41, 55)
M = specimen.mueller(SIZE).astype(np.float32)
ALWAYS = {"rotate": 1, "flip_left_right": 0.5, "flip_up_down": 0.5, "seed": 1}
NEVER = {"rotate": 0, "flip_left_right": 0, "flip_up_down": 0}


def pose(sample):
    """Mirrored about the horizontal, or not, and then turned."""
    return sample["angle"], 0 if sample["mirrored"] else None


def classes(*placed):
    z = specimen.own_coordinates(SIZE, *placed)
    return (z.real > 0.213) + 2 * (z.imag > -0.287) + 4 * (abs(z - 0.5 - 0.3j) < 0.31)


def inside(*placed):
    z = specimen.own_coordinates(SIZE, *placed, scale=1)
    return (abs(z.real) <= (SIZE[1] - 1) / 2 + 1e-3) & (abs(z.imag) <= (SIZE[0] - 1) / 2 + 1e-3)


def samples_of(batch):
    columns = [zip(*v, strict=True) if isinstance(v, tuple) else v for v in batch.values()]
    return [dict(zip(batch, row, strict=True)) for row in zip(*columns, strict=True)]


def triple(size=(), na=4, ng=4):
    A, W = oracle.polarimeter(np.random.default_rng(0), na, ng)
    if size:  # Smooth, as in an instrument.
        drift = oracle.retarder(10 + 8 * specimen.own_coordinates(size).real, 20)
        A, W = oracle.image(A @ drift), oracle.image(drift @ W)
    return oracle.intensities(A, M, W), A, W


def solved(B, A, W):
    A, W = (np.linalg.pinv(oracle.stack(m)) for m in (A, W))
    return oracle.image(A @ oracle.stack(B) @ W)


def assert_is_the_moved_specimen(sample, mueller, part=np.s_[:]):
    valid, truth = sample["valid"], classes(*pose(sample))
    np.testing.assert_array_equal(valid, inside(*pose(sample)))
    error = mueller - specimen.mueller(SIZE, *pose(sample))[part]
    assert abs(error[..., valid]).max() < 5e-3
    assert abs(np.moveaxis(mueller[..., ~valid], -1, 0) - np.eye(4)[part]).max(initial=0) < 1e-4
    away_from_edges = ndimage.minimum_filter(truth, 3) == ndimage.maximum_filter(truth, 3)
    assert (sample["labels"] == truth)[valid & away_from_edges].all()
    assert set(sample["labels"][valid]) <= set(classes().flat)
    np.testing.assert_array_equal(sample["labels"] == -100, ~valid)


@pytest.mark.parametrize("planes", [(4, 4), (16,)])
def test_mueller_samples_are_those_of_the_moved_specimen(planes):
    augment, given = malus.Augment("mueller", max_angle=180, **ALWAYS), M.reshape(*planes, *SIZE)
    samples = [augment(given, classes()) for _ in range(8)]
    assert {sample["mirrored"] for sample in samples} == {False, True}
    for sample in samples:
        assert (sample["image"].shape, sample["image"].dtype) == (given.shape, np.float32)
        assert_is_the_moved_specimen(sample, sample["image"].reshape(M.shape))


@pytest.mark.parametrize("n", [3, 4])
def test_stokes_samples_are_those_of_the_moved_specimen(n):
    augment, part = malus.Augment("stokes", **ALWAYS), np.s_[:n, 0]  # From unpolarized light.
    for sample in samples_of(augment.batch(np.stack([M[part]] * 4), np.stack([classes()] * 4))):
        assert_is_the_moved_specimen(sample, sample["image"], part)


@pytest.mark.parametrize(("size", "na", "flat"), [((), 4, False), ((), 6, True), (SIZE, 4, False)])
def test_raw_samples_measure_as_the_moved_specimen(size, na, flat):
    augment, (B, A, W) = malus.Augment("raw", **ALWAYS), triple(size, na)
    given = B.reshape(-1, *SIZE) if flat else B, A, W
    for sample in (augment(given, classes()) for _ in range(4)):
        assert [m.shape for m in sample["image"]] == [m.shape for m in given]
        moved, *states = sample["image"]
        assert_is_the_moved_specimen(sample, solved(moved.reshape(B.shape), *states))


def test_pairs_of_states_move_as_their_grid_does():
    B, A, W = triple()
    rows, columns = np.divmod(np.random.default_rng(0).permutation(16), 4)
    grid = malus.Augment("raw", **ALWAYS)((B, A, W))["image"]
    pairs = malus.Augment("raw", **ALWAYS)((B[rows, columns], A[rows], W[:, columns]))["image"]
    expected = grid[0][rows, columns], grid[1][rows], grid[2][:, columns]
    for found, wanted in zip(pairs, expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-6)


def test_a_mirrored_border_is_not_valid_and_raw_samples_agree_with_it():
    raw, direct = (
        malus.Augment(kind, fill="mirror", **ALWAYS)(image, classes())
        for kind, image in (("raw", triple()), ("mueller", M))
    )
    np.testing.assert_allclose(solved(*raw["image"]), direct["image"], atol=1e-4)
    for sample in (raw, direct):
        np.testing.assert_array_equal(sample["labels"] != -100, inside(*pose(sample)))
    z = specimen.own_coordinates(SIZE, *pose(direct), scale=1)
    points = (SIZE[0] - 1) / 2 - z.imag, z.real + (SIZE[1] - 1) / 2
    brightness = ndimage.map_coordinates(M[0, 0], points, order=1, mode="mirror")
    np.testing.assert_allclose(direct["image"][0, 0], brightness, atol=1e-4)


def test_the_defaults_are_the_papers():
    count, corners = 1000, np.array([[0, 1], [2, 3]])
    batch = malus.Augment("stokes", seed=0).batch(np.ones((count, 3, 1, 1)))
    turn = (batch["angle"] + 90) % 180 - 90
    # Left-right is up-down and half a turn, so both flips together are half a turn.
    left_right = abs(batch["angle"] - 180) < 90
    up_down = batch["mirrored"] ^ left_right
    for happened, chance in [
        (turn != 0, 1 / 2),
        (left_right, 1 / 4),
        (up_down, 1 / 4),
        (left_right & up_down & (turn != 0), 1 / 32),
    ]:
        assert stats.binomtest(happened.sum(), count, chance).pvalue > 1e-3
    assert stats.kstest(turn[turn != 0], stats.uniform(-45, 90).cdf).pvalue > 1e-3
    for flip, expected in (("flip_left_right", corners[:, ::-1]), ("flip_up_down", corners[::-1])):
        sample = malus.Augment("stokes", **NEVER | {flip: 1})(np.ones((3, 2, 2)), corners)
        np.testing.assert_array_equal(sample["labels"], expected)


@pytest.mark.parametrize("case", ["mueller", "shared states", "own states"])
def test_a_batch_is_its_samples_one_after_another(case):
    B, A, W = triple(SIZE)
    W, scales = W[..., 0, 0], range(1, 5)  # Four, so that the batch looks like a matrix axis.
    kind, images = "raw", [(B * k, A * (k if case == "own states" else 1), W) for k in scales]
    stacked = [np.stack(arrays) for arrays in zip(*images, strict=True)]
    if case == "shared states":
        stacked[1:] = A, W
    elif case == "mueller":
        kind, images = case, [M.reshape(16, *SIZE) * k for k in scales]
        stacked = np.stack(images)
    labels, one_by_one = np.stack([classes() + k for k in scales]), malus.Augment(kind, **ALWAYS)
    batch = malus.Augment(kind, **ALWAYS).batch(stacked, labels)
    assert len(set(batch["angle"])) == 4
    np.testing.assert_equal(samples_of(batch), list(map(one_by_one, images, labels)))


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("fill", ["identity", "mirror"])
def test_what_was_not_measured_is_finite_and_not_valid(interpolation, fill):
    holed = M.copy()
    holed[1, 2, 18:22, 20:25], holed[0, 0, 12:14, 30:32] = np.nan, np.inf
    found, whole = (
        malus.Augment("mueller", interpolation=interpolation, fill=fill, **ALWAYS)(m, classes())
        for m in (holed, M)
    )
    valid, lost = found["valid"], whole["valid"] & ~found["valid"]
    assert np.isfinite(found["image"]).all()
    assert 20 <= lost.sum() <= 90  # 24 pixels, and the filter's reach.
    assert (found["image"][..., lost] == np.eye(4)[..., None]).all()
    np.testing.assert_array_equal(found["image"][..., valid], whole["image"][..., valid])
    np.testing.assert_array_equal(found["labels"] == -100, ~valid)


def test_a_linear_analysers_missing_row_leaves_the_others_valid():
    three_rows = M.copy()
    three_rows[3] = np.nan
    found, whole = (malus.Augment("mueller", **ALWAYS)(m) for m in (three_rows, M))
    whole["image"][3] = np.eye(4)[3, :, None, None]
    np.testing.assert_equal(found, whole)
    assert not malus.Augment("mueller")(M * np.nan)["valid"].any()


def test_clipped_and_uncalibrated_raw_pixels_become_air():
    B, A, W = triple(SIZE)
    B = (B * 500).astype(np.uint16)
    B[1, 2, 5, 6], A[0, 0, 0, 0], W[3, 1, 9, 9] = 4095, np.nan, np.inf
    sample = malus.Augment("raw", saturation=4095, **NEVER)((B, A, W))
    assert np.argwhere(~sample["valid"]).tolist() == [[0, 0], [5, 6], [9, 9]]
    assert abs(solved(*sample["image"])[..., ~sample["valid"]] - np.eye(4)[..., None]).max() < 1e-5


@pytest.mark.parametrize("planes", [(4, 4), (16,)])
def test_a_dark_hides_no_clipped_pixel(planes):
    light, A, W = triple(SIZE)
    dark = np.random.default_rng(0).integers(20, 40, light.shape)
    B = (light * 500 + dark).astype(np.uint16)
    B[1, 2, 5, 6] = 4095
    turned = malus.rotate((B, A, W), 180, dark=dark, saturation=4095)[0][..., ::-1, ::-1]
    np.testing.assert_array_equal(turned, np.where(B == 4095, np.nan, B - dark))
    B, dark = (array.reshape(*planes, *SIZE) for array in (B, dark))
    sample = malus.Augment("raw", dark=dark, saturation=4095, **NEVER)((B, A, W))
    assert np.argwhere(~sample["valid"]).tolist() == [[5, 6]]
    np.testing.assert_array_equal(sample["image"][0][..., 0, :], (B - dark)[..., 0, :])


def test_a_long_list_of_pairs_is_not_counted_as_a_grid():
    A, B = np.random.default_rng(0).random((36, 4)), np.ones((36, 8, 8), np.float32)
    np.testing.assert_array_equal(malus.Augment("raw", **NEVER)((B, A, A.T))["image"][0], B)


@pytest.mark.parametrize(
    ("given", "ignore", "expected"),
    [
        ("u1", -100, "i8"),
        ("u1", 255, "u1"),
        ("i1", -100, "i1"),
        ("i1", 255, "i8"),
        ("bool", -100, "i8"),
        ("bool", 0, "bool"),
        ("bool", 255, "i8"),
        (">i2", -1, "i2"),
        ("u8", -100, "i8"),
        ("i8", -100, "i8"),
        ("f4", -100, "f4"),
        ("f2", 65535, "f8"),
    ],
)
def test_labels_keep_their_type_if_it_holds_ignore(given, ignore, expected):
    extreme = {"i8": 2**62 + 1, "u8": 2**62 + 1, "u1": 200, "f4": 0.3}.get(given, 1)
    masks = np.stack([classes() == k for k in range(3)])
    labels = np.where(masks, extreme, 0).astype(given)
    sample = malus.Augment("mueller", ignore=ignore, **ALWAYS)(M, labels)
    plain = malus.Augment("mueller", **ALWAYS)(M, classes())["labels"]
    wanted = np.stack([np.where(plain == k, labels.max().item(), 0) for k in range(3)])
    assert sample["labels"].dtype == expected
    np.testing.assert_array_equal(sample["labels"], np.where(sample["valid"], wanted, ignore))
    assert malus.Augment("mueller", ignore=ignore, **NEVER)(M, labels)["labels"].dtype == expected


def test_unknown_labels_are_ignored():
    unknown, augment = classes() == 3, malus.Augment("mueller", **NEVER)
    for labels in (np.where(unknown, np.nan, 1), np.ma.array(np.ones(SIZE, "u1"), mask=unknown)):
        np.testing.assert_array_equal(augment(M, labels)["labels"], np.where(unknown, -100, 1))


def test_results_share_no_memory_with_the_dataset():
    given, labels = [m.astype(np.float32) for m in triple()], classes()
    for array in (*given, labels):
        array.flags.writeable = False
    sample = malus.Augment("raw", **NEVER)(given, labels)
    for found, original in zip((*sample["image"], sample["labels"]), (*given, labels), strict=True):
        np.testing.assert_array_equal(found, original)
        assert found.flags.c_contiguous and not np.shares_memory(found, original)


@pytest.mark.parametrize("name", ["cuda-on-host", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_gpu_gives_the_same(name, monkeypatch):
    B, A, W = triple(SIZE)
    S = M[None, :3, 0].copy()
    S[0, 1, 20, 20] = B[1, 1, 20, 20] = A[0, 0, 25, 25] = np.nan

    def both(call):
        raw = call(malus.Augment("raw", **ALWAYS), (B, A, W[..., 0, 0]), classes().astype("u1"))
        stokes = call(malus.Augment("stokes", **ALWAYS).batch, S)
        return *raw["image"], raw["valid"], raw["labels"], *stokes.values()

    expected = both(lambda function, *arguments: function(*arguments))
    for found, wanted in zip(both(activate(name, monkeypatch)), expected, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)


def test_a_seed_repeats_and_a_copy_goes_on_alike():
    def angles(augment):
        return augment.batch(np.ones((5, 3, 2, 2)))["angle"].tolist()

    first, second, *others = (
        malus.Augment("stokes", rotate=1, seed=s) for s in (7, 7, 8, None, None)
    )
    assert (drawn := angles(first)) == angles(second)
    assert len({*drawn, *(angle for other in others for angle in angles(other))}) == 20
    copies = pickle.loads(pickle.dumps(first)), copy.deepcopy(first)
    assert angles(first) == angles(second) == angles(copies[0]) == angles(copies[1]) != drawn


@pytest.mark.parametrize(
    ("kind", "method", "shape", "words"),
    [
        ("mueller", "__call__", (2, 4, 4, 8, 9), "call .batch"),
        ("mueller", "__call__", (4, 16, 8, 9), "call .batch"),
        ("stokes", "__call__", (4, 4, 8, 9), "call .batch"),
        ("mueller", "batch", (4, 4, 8, 9), "For one sample"),
        ("mueller", "__call__", (4, 8, 9), r"not \(4, 4, H, W\) or \(16, H, W\)"),
        ("mueller", "__call__", (4, 4), "has shape"),
        ("stokes", "batch", (), "has shape"),
        ("stokes", "__call__", (3, 0, 5), "0x5"),
        ("raw", "__call__", (3, 8, 9), "tuple of three"),
    ],
)
def test_wrong_shapes_are_refused(kind, method, shape, words):
    with pytest.raises(malus.MalusError, match=words):
        getattr(malus.Augment(kind), method)(np.ones(shape))


@pytest.mark.parametrize("shape", [(8, 9, 4, 4), (8, 9, 16), (2, 8, 9, 4, 4)])
def test_the_advice_for_channels_last_works(shape):
    augment, names = malus.Augment("mueller"), {"np": np, "image": np.ones(shape)}
    call = augment.batch if len(shape) == 5 else augment
    with pytest.raises(malus.MalusError) as refusal:
        call(names["image"])
    assert call(eval(str(refusal.value).split("pass ")[1], names))["valid"].shape[-2:] == (8, 9)


def test_other_mistakes_are_refused():
    (B, A, W), mueller, raw = triple(), malus.Augment("mueller"), malus.Augment("raw")
    for words, mistake in {
        "Did you mean 'mueller'": lambda: malus.Augment("Muller"),
        "a chance, must be from 0 to 1": lambda: malus.Augment("raw", rotate=45),
        "max_angle": lambda: malus.Augment("raw", max_angle=-1),
        "unknown fill": lambda: malus.Augment("raw", fill="nan"),
        "ignore must": lambda: malus.Augment("raw", ignore=np.nan),
        "seed must": lambda: malus.Augment("raw", seed=-1),
        "is for raw": lambda: malus.Augment("stokes", saturation=255),
        "second argument": lambda: mueller((M, classes())),
        "whole image": lambda: mueller(M, 3),
        "columns last": lambda: mueller(M, np.ones((*SIZE, 3))),
        r"not \(1, ..., 41, 55\)": lambda: mueller.batch(M[None], np.ones((2, *SIZE))),
        "real numbers": lambda: mueller(M, np.full(SIZE, "tumour")),
        "uint64": lambda: mueller(M, np.full(SIZE, 2**63, np.uint64)),
        "B has 1 samples": lambda: raw.batch((B[None], np.stack([A, A]), W)),
        "call .batch": lambda: raw((B[None], A, W)),
        "For one sample": lambda: raw.batch((B, A, W)),
        "B has shape": lambda: raw((B[:3], A, W)),
        "pixels, but A": lambda: raw((B, np.ones((4, 4, 5, 5)), W)),
        "W is not finite": lambda: raw((B, A, W * np.nan)),
    }.items():
        with pytest.raises(malus.MalusError, match=words):
            mistake()


def test_it_does_not_import_torch():
    code = "import sys, numpy, malus; malus.Augment('stokes')(numpy.ones((3, 2, 2)))"
    subprocess.run([sys.executable, "-c", f"{code}; sys.exit('torch' in sys.modules)"], check=True)
