import itertools
import tracemalloc

import cv2
import h5py
import numpy as np
import pytest
import scipy.io
import tifffile
from pydantic import ValidationError

from malus.errors import FileError
from malus.storage import stored
from malus.storage.inputs import ReadOptions, describe_file, open_inputs, read_dark
from malus.storage.maps import MapStyle, write_maps

RNG = np.random.default_rng(0)
M = RNG.random((3, 4, 4, 18, 20), np.float32)
B = RNG.integers(0, 4000, (2, 6, 5, 18, 20), np.uint16)
MOSAICS = RNG.integers(0, 255, (17, 18, 20), np.uint8)


def opened(*paths, **options):
    return open_inputs(paths, ReadOptions(**options))


def check(inputs, kind, frames):
    assert (inputs.kind, len(inputs), inputs.shape) == (kind, len(frames), frames.shape[1:])
    for item, frame in zip(inputs, frames, strict=True):
        np.testing.assert_array_equal(item.data, frame, strict=True)
        assert item.data.flags.c_contiguous
    np.testing.assert_array_equal(inputs[-1].data, frames[-1])


def save_mat73(path, **arrays):
    with h5py.File(path, "w", userblock_size=512) as file:
        for name, array in arrays.items():
            file[name] = array.T
            file[name].attrs["MATLAB_class"] = np.bytes_("single")
        file["note"] = np.zeros((30, 30), np.uint16)
        file["note"].attrs["MATLAB_class"] = np.bytes_("char")
        file["link"] = h5py.ExternalLink("other.mat", "/M")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\0\x02IM")


SAVERS = {
    "a.npy": lambda path, array: np.save(path, array),
    "big-endian.npy": lambda path, a: np.save(path, np.asfortranarray(a, a.dtype.newbyteorder())),
    "a.npz": lambda path, array: np.savez(path, exposure=3, x=array),
    "compressed.npz": lambda path, array: np.savez_compressed(path, x=array),
    "a.MAT": lambda path, array: scipy.io.savemat(str(path), {"x": array, "n": 1, "note": "hi"}),
    "v73.mat": lambda path, array: save_mat73(path, x=array),
}


@pytest.fixture(params=SAVERS)
def save(request, tmp_path):
    def save(array):
        SAVERS[request.param](tmp_path / request.param, array)
        return tmp_path / request.param

    return save


@pytest.mark.parametrize("axes", ["agyx", "yxag", "tagyx", "tyxag", "yxagt"])
def test_usual_axes_are_told_from_the_shape(save, axes):
    frames = M if "t" in axes else M[:1]
    check(opened(save(np.einsum(f"tagyx->{axes}", frames)), kind="mueller"), "mueller", frames)


def test_any_order_of_axes_can_be_named(save):
    for axes in map("".join, list(itertools.permutations("tagyx"))[::13]):
        path = save(np.einsum(f"tagyx->{axes}", B))
        check(opened(path, kind="intensities", axes=axes), "intensities", B)


@pytest.mark.parametrize(("order", "slow_fast"), [("analyser", "ga"), ("generator", "ag")])
def test_flat_states_follow_the_order(save, order, slow_fast):
    path = save(np.einsum(f"agyx->yx{slow_fast}", B[0]).reshape(18, 20, 30))
    check(opened(path, states="6x5", order=order), "intensities", B[:1])
    with pytest.raises(FileError, match="--order"):
        opened(path, states="6x5")


def test_pairs(save):
    pairs = B.reshape(2, 30, 18, 20)
    check(opened(save(pairs), states="30"), "intensities", pairs)


@pytest.mark.parametrize(
    ("shape", "options", "flag"),
    [
        ((4, 4, 18, 20), {}, "--kind"),
        ((16, 18, 20), {}, "--kind"),
        ((4, 4, 4, 4), {"kind": "mueller"}, "--axes agyx or yxag"),
        ((16, 20, 16), {"kind": "mueller", "order": "analyser"}, "--axes nyx or yxn"),
        ((17, 18, 20), {"kind": "mosaic"}, "--axes tyx or yxt"),
        ((8, 8, 18, 20), {"kind": "intensities"}, "--states"),
        ((4, 4, 18, 20), {"kind": "intensities", "axes": "yxagt"}, "--axes"),
        ((3, 3, 18, 20), {"kind": "mueller"}, "4x4"),
    ],
)
def test_doubt_names_the_option_that_settles_it(save, shape, options, flag):
    path = save(np.zeros(shape, np.float32))
    with pytest.raises(FileError, match=flag) as caught:
        opened(path, **options)
    assert str(caught.value).startswith(str(path))


def test_cut_files_are_refused_by_name(save, capfd):
    path = save(M)
    whole = path.read_bytes()
    for length in [0, 3, 100, 130, 200, 600, len(whole) // 2]:
        path.write_bytes(whole[:length])
        with pytest.raises(FileError) as caught:
            list(opened(path, kind="mueller"))
        assert str(caught.value).startswith(str(path))
    assert capfd.readouterr() == ("", "")


def test_too_much_is_refused_before_it_is_decoded(save, monkeypatch):
    monkeypatch.setattr(stored, "MAX_BYTES", M[0].nbytes - 1)
    with pytest.raises(FileError, match="over the limit"):
        opened(save(M[0]), kind="mueller")[0]


def test_complex_values_are_refused(save):
    with pytest.raises(FileError, match="complex"):
        opened(save(M[0] * 1j), kind="mueller")[0]


def test_names_tell_the_kind_and_variable_chooses(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, M=M[0], B=M[1], extra=M[2], dolp=M[0, 0, 0])
    check(opened(path, variable="B"), "intensities", M[1:2])
    check(opened(path, kind="mueller"), "mueller", M[:1])
    for options, cause in [
        ({}, "M, B, extra, dolp.*--variable"),
        ({"variable": "extar"}, "Did you mean 'extra'"),
        ({"variable": "dolp"}, "--kind"),
    ]:
        with pytest.raises(FileError, match=cause):
            opened(path, **options)


@pytest.mark.parametrize(("frame", "na", "ng"), [(B[0], 6, 5), (B[0].reshape(30, 18, 20), 30, 30)])
def test_a_file_can_bring_its_own_dark_and_calibration(tmp_path, frame, na, ng):
    a, w = RNG.random((na, 4)), RNG.random((4, ng))
    np.savez(tmp_path / "a.npz", B=frame, A=a, W=w, dark=MOSAICS[0])
    inputs = opened(tmp_path / "a.npz")
    check(inputs, "intensities", frame[None])
    np.testing.assert_equal((inputs[0].matrices, inputs[0].dark), ((a, w), MOSAICS[0]))
    assert inputs[0].matrices_from == str(tmp_path / "a.npz")


def test_a_pickle_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    np.savez(tmp_path / "a.npz", mosaic=np.full((2, 2), Trap()))
    with pytest.raises(FileError, match="object"):
        opened(tmp_path / "a.npz")[0]
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize("ending", [".npz", ".mat", ".ome.tif"])
@pytest.mark.parametrize("frames", [None, 1, 3])
def test_our_own_mueller_matrices_open_with_no_options(tmp_path, ending, frames):
    path = tmp_path / f"a{ending}"
    styles = dict.fromkeys(["aop", "mueller_normalized", "mueller"], MapStyle("°", None, "gray"))
    with write_maps(path, styles, frames=frames) as writer:
        for m in M[: frames or 1]:
            writer.add({"aop": m[1, 1], "mueller_normalized": m / m[0, 0], "mueller": m})
    check(opened(path), "mueller", M[: frames or 1])
    facts = describe_file(path)
    assert facts["kind"] == "mueller"
    assert facts["array aop"].endswith("18, 20) float32")


@pytest.mark.parametrize("ending", [".npz", ".mat", ".ome.tif", ".png"])
def test_our_other_maps_are_described_but_never_taken_for_mosaics(tmp_path, ending):
    path = tmp_path / f"a{ending}"
    with write_maps(path, {"dolp": MapStyle("", None, "viridis")}, frames=None) as writer:
        writer.add({"dolp": M[0, 0, 0]})
    with pytest.raises(FileError, match=r"--kind|colour picture") as caught:
        opened(path)[0]
    assert describe_file(path)["as an input"] in str(caught.value)


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "v73.mat", "a.tif"])
def test_one_frame_of_many_is_read_alone(tmp_path, name):
    frames = np.zeros((100, 200, 200), np.float32)
    SAVERS.get(name, tifffile.imwrite)(tmp_path / name, frames)
    inputs = opened(tmp_path / name, kind="mosaic", axes="tyx")
    tracemalloc.start()
    inputs[70]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * frames[0].nbytes


def write_pages(path, pages):
    with tifffile.TiffWriter(path) as file:
        for page in pages:
            file.write(page)


@pytest.mark.parametrize(
    "write",
    [
        write_pages,
        lambda path, pages: cv2.imwritemulti(str(path), list(pages)),
        lambda path, pages: tifffile.imwrite(path, pages, byteorder=">"),
        lambda path, pages: tifffile.imwrite(path, pages, imagej=True, truncate=True),
        lambda path, pages: tifffile.imwrite(path, pages, ome=True),
    ],
)
def test_tiff_stacks(tmp_path, write):
    path = tmp_path / "a.tif"
    write(path, MOSAICS[:5])
    check(opened(path), "mosaic", MOSAICS[:5])
    write(path, B.reshape(60, 18, 20))
    check(opened(path, states="6x5", order="generator"), "intensities", B)
    write(path, M.reshape(48, 18, 20))
    for options, flag in [({}, "--kind"), ({"kind": "intensities"}, "--states")]:
        with pytest.raises(FileError, match=flag):
            opened(path, order="generator", **options)


def test_a_tiff_with_a_time_axis_holds_mosaics(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", MOSAICS, imagej=True, metadata={"axes": "TYX"})
    check(opened(tmp_path / "a.tif"), "mosaic", MOSAICS)


@pytest.mark.parametrize(
    ("array", "options"),
    [
        (M[0], {"photometric": "minisblack"}),
        (M[0], {"photometric": "rgb", "planarconfig": "separate"}),
        (M[0].transpose(2, 3, 0, 1), {"photometric": "rgb"}),
        (M[0].reshape(16, 18, 20).transpose(1, 2, 0), {}),
    ],
)
def test_matrices_as_tifffile_saves_them(tmp_path, array, options):
    tifffile.imwrite(tmp_path / "a.tif", array, **options)
    check(opened(tmp_path / "a.tif", kind="mueller", order="generator"), "mueller", M[:1])


def test_unequal_pages_are_refused(tmp_path):
    write_pages(tmp_path / "a.tif", [MOSAICS[0], MOSAICS[1, :10]])
    with pytest.raises(FileError, match=r"a\.tif: page 1 is \(10, 20\)"):
        list(opened(tmp_path / "a.tif"))


def write_folder(folder, images):
    folder.mkdir()
    for number, image in enumerate(images):
        cv2.imwrite(str(folder / f"img{number}.png"), image)
    return folder


def test_a_folder_holds_mosaics(tmp_path):
    inputs = opened(write_folder(tmp_path / "a", MOSAICS))
    check(inputs, "mosaic", MOSAICS)
    assert (inputs[10].name, inputs[10].saturation) == (str(tmp_path / "a" / "img10.png"), 255)
    with pytest.raises(IndexError):
        inputs[17]
    with pytest.raises(FileError, match="--kind"):
        opened(tmp_path / "a", order="analyser")


def test_folders_of_states(tmp_path):
    frames = B.copy()
    frames[1, 2, 3, 0, 0] = 4095
    for name, frame in zip("ab", frames, strict=True):
        write_folder(tmp_path / name, frame.swapaxes(0, 1).reshape(30, 18, 20))
    inputs = opened(tmp_path / "*", states="6x5", order="analyser")
    check(inputs, "intensities", frames)
    assert [item.saturation for item in inputs] == [65535, 4095]
    (tmp_path / "a" / "img7.png").rename(tmp_path / "b" / "img30.png")
    with pytest.raises(FileError, match=r"\(29, 18, 20\) doesn't fit 6x5"):
        opened(tmp_path / "*", states="6x5", order="analyser")


@pytest.mark.parametrize("odd", [MOSAICS[0, :10], B[0, 0, 0]])
@pytest.mark.parametrize("options", [{}, {"states": 2}])
def test_a_frame_unlike_the_first_names_both_files(tmp_path, odd, options):
    with pytest.raises(FileError, match=r"img1\.png: is .* but .*img0\.png is"):
        opened(write_folder(tmp_path / "a", [MOSAICS[0], odd]), **options)


def test_kinds_are_not_mixed(tmp_path):
    np.savez(tmp_path / "1.npz", M=M[0])
    np.savez(tmp_path / "2.npz", B=M[0])
    with pytest.raises(FileError, match=r"2\.npz.*intensities, but .*1\.npz.*mueller"):
        opened(tmp_path)


def test_darks_are_averaged(tmp_path):
    folder = write_folder(tmp_path / "a", MOSAICS)
    for options in (ReadOptions(), ReadOptions(states="6x5")):
        np.testing.assert_allclose(read_dark(folder, options), MOSAICS.mean(0), rtol=1e-6)
    np.testing.assert_array_equal(read_dark(folder / "img3.png", ReadOptions()), MOSAICS[3])
    folder = write_folder(tmp_path / "b", B.reshape(60, 18, 20))
    dark = read_dark(folder, ReadOptions(states="6x5", order="generator"))
    np.testing.assert_array_equal(dark, B.mean(0).astype(np.float32), strict=True)


def test_a_dark_is_stored_like_its_measurement(tmp_path):
    options = ReadOptions(kind="intensities", axes="txyga", variable="scan")
    for dark in (M[0], M[0, 0, 0]):
        np.savez(tmp_path / "a.npz", dark=dark.T, other=dark)
        np.testing.assert_array_equal(read_dark(tmp_path / "a.npz", options), dark)


def test_info_fails_on_a_damaged_file(tmp_path):
    (tmp_path / "a.png").write_bytes(cv2.imencode(".png", MOSAICS[0])[1].tobytes()[:200])
    with pytest.raises(FileError, match="cut short"):
        describe_file(tmp_path / "a.png")


def test_options_are_read_from_text_and_from_their_own_dump():
    options = ReadOptions(size="388 X 516", states="16", wavelength="550")
    assert (options.size, options.states, options.wavelength) == ((388, 516), (16,), 550)
    assert ReadOptions.model_validate_json(options.model_dump_json()) == options


@pytest.mark.parametrize(
    "options",
    [{"size": size} for size in ("388", "0x4", "3.5x4")]
    + [{"axes": axes} for axes in ("", "ayx", "yxx", "nagyx", "hw")]
    + [{"states": "4x4x4"}, {"kind": "mosaic", "states": 4}, {"kind": "mueller", "states": "8x8"}],
)
def test_options_that_make_no_sense(options):
    with pytest.raises(ValidationError):
        ReadOptions(**options)


def test_the_rotating_retarder_folder_gives_the_authors_matrix(data):
    inputs = opened(data / "mueller/queau_drr/smileys_630", states="8x8", order="analyser")
    twice = np.radians(np.arange(8) * 45)

    def states(degrees, sign):
        d, sin, cos = np.radians(degrees), np.sin(twice), np.cos(twice)
        loss = 1 - np.cos(d)
        return np.array([sin * 0 + 1, 1 - loss * sin**2, loss * cos * sin, sign * np.sin(d) * sin])

    a, w = states(72.30, 1).T, states(72.35, -1)
    m = np.linalg.pinv(a) @ inputs[0].data.transpose(2, 3, 0, 1) @ np.linalg.pinv(w)
    diagonal = np.nanmedian(np.einsum("yxii->yxi", m) / m[..., 0, :1], axis=(0, 1))
    np.testing.assert_allclose(diagonal, [1, 0.1505, -0.1297, -0.0570], atol=2e-4)


@pytest.mark.parametrize("name", ["Dark", "DARK", "BRUIT"])
def test_a_dark_is_found_in_any_case(tmp_path, name):
    scipy.io.savemat(tmp_path / "a.mat", {"mosaic": MOSAICS[0], name: MOSAICS[1]})
    np.testing.assert_array_equal(opened(tmp_path / "a.mat")[0].dark, MOSAICS[1])
    np.testing.assert_array_equal(read_dark(tmp_path / "a.mat", ReadOptions()), MOSAICS[1])


@pytest.mark.parametrize(
    "stems", [[0, 45, 90, 135], [f"{g}_{a}" for g in range(4) for a in range(4)]]
)
def test_frames_named_by_angles_are_not_taken_for_mosaics(tmp_path, stems):
    for stem in stems:
        np.save(tmp_path / f"{stem}.npy", np.ones((4, 4)))
    with pytest.raises(FileError, match="named by angles"):
        open_inputs([tmp_path], ReadOptions())
    assert len(open_inputs([tmp_path], ReadOptions(kind="mosaic"))) == len(stems)
