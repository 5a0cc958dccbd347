"""Atomic writes."""

import os
from pathlib import Path

import pytest

from core.files import InputError, write_json


@pytest.mark.parametrize("name", ["pipe", "link"])
def test_special_file_is_never_replaced(name):
    os.mkfifo("pipe")
    Path("link").symlink_to("pipe")
    with pytest.raises(InputError, match=f"{name}: cannot be written, because it is a special file"):
        write_json(Path(name), 1)
    assert Path(name).is_fifo()
    assert sorted(os.listdir()) == ["link", "pipe"]


def test_failed_write_keeps_the_previous_content():
    write_json(Path("a.json"), 1)
    with pytest.raises(TypeError):
        write_json(Path("a.json"), [2, object()])
    assert Path("a.json").read_text() == "1"
    assert os.listdir() == ["a.json"]


def test_file_in_place_of_the_directory_is_reported():
    Path("a").touch()
    with pytest.raises(InputError, match="a/b.json: cannot be written"):
        write_json(Path("a/b.json"), 1)
