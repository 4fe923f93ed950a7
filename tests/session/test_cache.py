import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from sporeling import ModelError, Session
from sporeling.backends.cpu import CpuBackend
from sporeling.runtime import cache as disk
from sporeling.runtime import cache_files, cache_writer
from sporeling.runtime.cache import Cache, Entry
from tests.session.models import ADD, AFFINE, MIXED, model

X = np.float32([[1, 0, 0]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SPORELING_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "plans"


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that the CPU back end is asked to compile."""
    graphs, backend = [], CpuBackend
    compile_ = backend.compile
    monkeypatch.setattr(backend, "compile", lambda self, graph, *a: graphs.append(graph) or compile_(self, graph, *a))
    return graphs


def answer(source, **options):
    return Session(source, **options).run([X])["y"].tolist()


def test_a_warm_start_imports_no_compiler(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(AFFINE)
    answer(path)
    script = "import sys, sporeling; print(sporeling.Session(sys.argv[1]).run([[[1, 0, 0]]])['y'], *sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True, check=True).stdout
    assert printed.startswith("[[11. 22.]]")
    ours = [f"sporeling.{name}" for name in ("graph", "ops", "formats", "passes", "schedule", "backends")]
    ours += [f"sporeling.runtime.{name}" for name in ("arena", "chain")]
    assert not {*ours, "llvmlite", "onnx", "ml_dtypes", "rich", "psutil", "dataclasses"} & set(printed.split())


def test_a_cold_start_imports_only_the_messages_of_onnx():
    script = "import sys, sporeling; sporeling.Session(sys.stdin.buffer.read()); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", script], input=AFFINE, capture_output=True, check=True).stdout
    assert {b"llvmlite", b"onnx", b"ml_dtypes"} & set(printed.split()) == {b"llvmlite"}


def test_the_key_is_content_and_target(tmp_path, compiled, monkeypatch):
    (path := tmp_path / "model.onnx").write_bytes(AFFINE)
    assert answer(path) == answer(AFFINE) == answer(path, threads=3) == [[11, 22]]
    assert len(compiled) == 1
    monkeypatch.setenv("SPORELING_ISA", "sse2")
    assert answer(path) == [[11, 22]]
    assert len(compiled) == 2


@pytest.mark.parametrize("name", ["ops/deep/conv.py", "ops/conv.pyc"])
def test_the_key_follows_our_own_code_also_where_only_bytecode_is_shipped(tmp_path, monkeypatch, name):
    monkeypatch.setattr(disk, "__file__", str(tmp_path / "runtime" / "cache.py"))
    (path := tmp_path / name).parent.mkdir(parents=True)
    path.write_text("old")
    version = disk._own_version.__wrapped__
    first = version()
    (tmp_path / "__pycache__").mkdir()
    (tmp_path / "__pycache__" / "errors.pyc").touch()
    assert version() == first
    path.write_text("new")
    os.utime(path, (1, 1))
    assert version() != first


def test_an_edit_that_keeps_size_and_time_is_noticed(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(AFFINE)
    before = path.stat()
    assert answer(path) == answer(path) == [[11, 22]]
    path.write_bytes(AFFINE.replace(np.float32(10).tobytes(), np.float32(50).tobytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer(path) == [[51, 22]]


def test_a_settled_file_is_hashed_once(tmp_path, monkeypatch):
    monkeypatch.setattr(cache_writer, "has_settled", lambda status: True)
    (path := tmp_path / "model.onnx").write_bytes(AFFINE)
    answer(path)
    monkeypatch.delattr(cache_writer, "hash_bytes")
    assert answer(path) == [[11, 22]]


def test_external_weights_are_part_of_the_key(tmp_path, compiled):
    proto = onnx.load_from_string(AFFINE)
    proto.graph.initializer[1].CopyFrom(onnx.numpy_helper.from_array(np.float32([10, 20]), "b"))
    onnx.save(proto, path := tmp_path / "model.onnx", save_as_external_data=True, location="data", size_threshold=0)
    assert answer(path) == answer(path) == [[11, 22]] and len(compiled) == 1
    (tmp_path / "data").write_bytes(np.float32([70, 80]).tobytes())
    assert answer(path) == [[71, 82]]
    with pytest.raises(ModelError, match="by its path"):
        answer(path.read_bytes())
    (tmp_path / "data").unlink()
    with pytest.raises(ModelError, match="missing"):
        answer(path)


def test_every_kind_of_plan_reuses_its_code(compiled):
    def run_all():
        assert_array_equal(Session(MIXED).run([[1, 2], ["a", "b"]])["y"], [2, 4])
        assert_array_equal(Session(ADD).run([[1, 2], [1]])["sum"], [2, 3])
        assert_array_equal(Session(model("g (float[] x) => (float[] y) { y = Neg(x) }")).run([[1]])["y"], [-1])
        return len(compiled)

    assert run_all() == run_all() > 0


def test_a_damaged_entry_is_rebuilt(folder, compiled):
    answer(AFFINE)
    (entry,) = folder.glob("*.plan")
    entry.write_bytes(entry.read_bytes()[:-1])
    assert answer(AFFINE) == answer(AFFINE) == [[11, 22]]
    assert len(compiled) == 2


@pytest.mark.parametrize("size", [100, 3 << 20])
def test_damage_anywhere_is_a_miss(folder, size):
    cache, entry = Cache.open(), Entry({"a": [1]}, [b"code", b"more"], [memoryview(b"w" * size), memoryview(b"")])
    assert cache.store("digest", "setting", entry)
    assert cache.load("digest", "setting") == entry and cache.load("digest", "other") is None
    (path,) = folder.glob("*.plan")
    good = path.read_bytes()
    places = [0, 8, 15, 16, 24, 40, good.index(b"codemore"), good.index(b"www") + size // 2]
    flipped = [good[:place] + bytes([good[place] ^ 1]) + good[place + 1 :] for place in places]
    for damaged in [b"", good[:20], good[:-1], good + b"x", bytes(len(good)), *flipped]:
        path.write_bytes(damaged)
        assert cache.load("digest", "setting") is None
    path.write_bytes(good)
    assert cache.load("digest", "setting") == entry


def test_entries_are_private(folder):
    cache = Cache.open()
    cache.store("digest", "", Entry({}, [], []))
    (path,) = folder.iterdir()
    assert not (folder.stat().st_mode | path.stat().st_mode) & 0o077
    path.chmod(0o666)
    assert cache.load("digest", "") is None


def test_what_was_used_longest_ago_is_evicted(folder, monkeypatch):
    monkeypatch.setattr(cache_files, "MOST_BYTES", 250_000)
    cache, entry = Cache.open(), Entry({}, [bytes(100_000)], [])
    cache.store("a" * 64, "", entry)
    cache.store("b" * 64, "", entry)
    (folder / "notes.txt").touch()
    cache.load("a" * 64, "")
    cache.store("c" * 64, "", entry)
    assert sorted(path.name[0] for path in folder.iterdir()) == ["a", "c", "n"]


def test_everything_works_without_a_folder(tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_bytes(AFFINE)
    monkeypatch.setenv("SPORELING_CACHE", str(path / "below a file"))
    assert answer(path) == [[11, 22]]
