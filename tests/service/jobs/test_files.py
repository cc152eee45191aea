import os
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


def test_the_folder_store_links_what_it_is_given_and_copies_what_it_gives_out(tmp_path):
    files, given = Files(Settings(data_dir=tmp_path)), tmp_path / "given"
    given.write_bytes(b"content")
    files.put("run", "a", given)
    assert given.samefile(tmp_path / "files/v1/runs/run/a")
    files.put("run", "a", given)  # As a second attempt does, when no link can be made.
    files.fetch("run", "a", tmp_path / "back")
    (tmp_path / "back").write_bytes(b"changed")
    assert b"".join(files.read("run", "a")) == b"content"


def test_the_folder_store_syncs_a_file_and_each_folder_on_the_way_to_it(tmp_path, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino) or fsync(descriptor))
    (tmp_path / "given").write_bytes(b"content")
    data = tmp_path / "data"
    Files(Settings(data_dir=data)).put("run", "inputs/a", tmp_path / "given")
    assert (data / "files/v1/runs/run/inputs/a").is_file()
    assert synced == {path.stat().st_ino for path in (data, *data.rglob("*"))}
