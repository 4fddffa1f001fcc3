import shutil
from pathlib import Path

import pytest


@pytest.fixture
def version1(tmp_path):
    """A folder of Malus's own files, as the first release wrote them."""
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures" / "version1.zip", tmp_path / "v1")
    return tmp_path / "v1"
