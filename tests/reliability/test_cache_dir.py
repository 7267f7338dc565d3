"""Whatever becomes of `cache_dir`, the text is the same."""

import os
import subprocess
import sys
import time

import pytest

from litert_lm.backends.webgpu import disk_cache, shaders
from tests.support.engines import cold_run, decode, gpu_engine, prefilled, random_ids

PROMPT = random_ids(4)
# Writes one entry for ever, with texts that any mixture of two writes would spoil.
WRITER = """
import itertools, pathlib, runpy, sys
cache = runpy.run_path(sys.argv[1])["DiskCache"](pathlib.Path(sys.argv[2]))
for digit in itertools.cycle("0123456789"):
    cache.put("key", digit * 300_000)
"""


@pytest.fixture
def check(checkpoints, gpu_adapter):
    def run(folder):
        shaders.kernel.cache_clear()  # as in a new process
        with gpu_engine(checkpoints["llama"], cache_dir=str(folder)) as engine:
            assert decode(prefilled(engine, PROMPT), 3) == cold_run(engine, PROMPT, 3)

    return run


def test_a_folder_that_is_damaged_or_cannot_be_written(check, tmp_path, monkeypatch):
    check(tmp_path)
    sound = {path: path.read_bytes() for path in tmp_path.iterdir()}
    damages = [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"+", b"-"), lambda data: b"\xff"]
    for index, (path, data) in enumerate(sound.items()):
        path.write_bytes(damages[index % 4](data))

    def refuse(*_):
        raise PermissionError(13, "Permission denied")  # a mode would not stop root

    with monkeypatch.context() as patch:
        patch.setattr(type(tmp_path), "write_bytes", refuse)
        check(tmp_path)
    check(tmp_path)
    assert len(sound) > 4 and {path: path.read_bytes() for path in tmp_path.iterdir()} == sound


def test_processes_that_share_it_and_are_killed_leave_only_whole_entries(check, tmp_path):
    cache, texts = disk_cache.DiskCache(tmp_path), set()
    cache.put("key", "0" * 300_000)
    writers = [subprocess.Popen([sys.executable, "-c", WRITER, disk_cache.__file__, tmp_path]) for _ in range(2)]
    try:
        deadline = time.monotonic() + 60
        while len(texts) < 10 and time.monotonic() < deadline:
            texts.add(cache.get("key"))
        check(tmp_path)
    finally:
        for writer in writers:
            writer.kill()
            writer.wait()
    assert texts | {cache.get("key")} == {digit * 300_000 for digit in "0123456789"}


def test_it_stays_small_and_the_users_own_files_stay(tmp_path, monkeypatch):
    cache = disk_cache.DiskCache(tmp_path)
    for age in range(6):
        cache.put(f"key {age}", "text")
        os.utime(cache._path(f"key {age}"), (0, 100 - age))
    theirs = [tmp_path / name for name in ("0" * 32, "model.partial")]
    abandoned, being_written = (tmp_path / f"{name}.litert-lm-partial" for name in "ab")
    for path in [*theirs, abandoned]:
        path.write_bytes(bytes(20_000))
        os.utime(path, (0, 0))
    being_written.touch()
    monkeypatch.setattr(disk_cache, "MAX_BYTES", 3 * 4096)
    disk_cache._prune.cache_clear()  # as in a new process
    cache.put("new", "text")
    assert [cache.get(f"key {age}") for age in range(6)] == ["text"] * 3 + [None] * 3
    assert all(path.exists() for path in [*theirs, being_written]) and not abandoned.exists()
