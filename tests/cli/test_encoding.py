import numpy as np

from tests.support.running import command


def test_a_name_outside_the_code_page_of_a_pipe_is_escaped(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")  # As on Windows, with output redirected.
    np.save(tmp_path / "frame.npy", np.ones((4, 4), np.uint8))
    result = command("process", "frame.npy", "-o", "偏光.npz", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert r"\u504f\u5149.npz" in result.stdout
