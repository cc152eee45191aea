import random

import pytest

from jax2tflite.service.jobs.files import Files
from jax2tflite.service.settings import Settings


@pytest.mark.parametrize("size", [0, 1, 8 << 20, (16 << 20) + 1])
def test_a_file_comes_back_whole_whatever_its_size(tmp_path, size):
    files, content = Files(Settings(data_dir=tmp_path)), random.Random(size).randbytes(size)
    (tmp_path / "given").write_bytes(content)
    files.put("run", "inputs/a", tmp_path / "given")
    files.fetch("run", "inputs/a", tmp_path / "back")
    assert (tmp_path / "back").read_bytes() == content

    files.delete("run")
    with pytest.raises(FileNotFoundError):
        files.read("run", "inputs/a")
