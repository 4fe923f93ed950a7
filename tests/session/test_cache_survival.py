"""The cache under mishaps and crowds. `LARGE` has an entry that is mapped, where that of `AFFINE` is copied."""

import errno
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

from sporeling import ModelError, Session, cli
from sporeling.runtime import cache as cache_module
from sporeling.runtime import cache_files, cache_lock, cache_writer
from sporeling.runtime.cache import Cache, Entry
from sporeling.session import build, variant
from tests.session.models import AFFINE, model
from tests.session.test_cache import answer, compiled, folder  # noqa: F401

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals, links and locks")

TABLE = np.arange(1 << 19, dtype=np.float32)
PLACES = [np.arange(0, len(TABLE), 1000)]
DIGEST, ENTRY = "a" * 64, Entry({"a": 1}, [b"code"], [memoryview(b"w" * (2 << 20))])


def lookup(table):
    proto = onnx.load_from_string(model("g (int64[n] i) => (float[n] y) { y = Gather(w, i) }"))
    proto.graph.initializer.append(onnx.numpy_helper.from_array(table, "w"))
    return proto.SerializeToString()


LARGE = lookup(TABLE)


def check(session, table=TABLE):
    assert_array_equal(session.run(PLACES)["y"], table[PLACES[0]])
    return session


def weights_of(session):
    return np.frombuffer(session._latest.images[0].weights, np.uint8).ctypes.data


def overwrite(path, offset, data):
    """In place, and with its times put back."""
    before = path.stat()
    while not cache_writer.has_settled(before):
        time.sleep(0.005)
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_cold_processes_build_once_and_map_one_file(tmp_path, folder):  # noqa: F811
    (path := tmp_path / "model.onnx").write_bytes(LARGE)
    script = """if True:
        import sys, sporeling
        session = sporeling.Session(sys.argv[1])
        files = {line.split()[4] for line in open("/proc/self/maps") if ".plan" in line}
        print(session.run([[7]])["y"][0], "llvmlite" in sys.modules, *files)
    """
    crowd = [
        subprocess.Popen([sys.executable, "-c", script, path], stdout=subprocess.PIPE, text=True) for _ in range(3)
    ]
    lines = sorted(process.communicate()[0].split() for process in crowd)
    (entry,) = folder.glob("*.plan")
    assert lines == [["7.0", str(built), str(entry.stat().st_ino)] for built in (False, False, True)]
    assert {file.suffix for file in folder.iterdir()} <= {".plan", ".seal", ".digest"}


def test_a_stuck_builder_is_not_waited_for_forever(monkeypatch):
    monkeypatch.setattr(cache_lock, "PATIENCE", 0.05)
    stuck, other = Cache.open(), Cache.open()
    with stuck.turn(), other.turn():
        assert stuck.claim(DIGEST, "") and other.claim(DIGEST, "")
        first, second = stuck.store(DIGEST, "", ENTRY), other.store(DIGEST, "", ENTRY)
    assert first == ENTRY and first.weights[0].obj is second.weights[0].obj


def test_a_kill_in_mid_write_leaves_nothing_in_the_way(folder):  # noqa: F811
    script = f"""if True:
        import os
        from sporeling.runtime.cache import Cache, Entry
        os.fsync = lambda _: os.kill(os.getpid(), 9)
        cache = Cache.open()
        with cache.turn():
            cache.claim("{DIGEST}", "")
            cache.store("{DIGEST}", "", Entry({{}}, [], [memoryview(bytes(2 << 20))]))
    """
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert sorted(file.suffix for file in folder.iterdir()) == [".lock", ".partial"]
    cache = Cache.open()
    with cache.turn():
        assert cache.claim(DIGEST, "") and cache.load(DIGEST, "") is None
        assert cache.store(DIGEST, "", ENTRY) == ENTRY
    assert sorted(file.suffix for file in folder.iterdir()) == [".plan", ".seal"]


@pytest.mark.parametrize(
    ("call", "number"), [("os.fsync", errno.ENOSPC), ("tempfile.mkstemp", errno.EROFS), ("os.makedirs", errno.EACCES)]
)
def test_sessions_share_their_weights_when_nothing_can_be_written(folder, compiled, monkeypatch, call, number):  # noqa: F811
    def refuse(*_, **__):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(call, refuse)
    with ThreadPoolExecutor(2) as threads:
        sessions = list(threads.map(lambda _: check(Session(LARGE)), range(2)))
    builds = len(compiled)
    sessions.append(check(Session(LARGE)))
    assert len(set(map(weights_of, sessions))) == 1 and len(compiled) == builds
    assert not list(folder.glob("*"))


def test_what_stays_in_memory_goes_with_its_last_user(monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: shutil._ntuple_diskusage(1, 1, 0))
    cache = Cache.open()
    kept = cache.store(DIGEST, "", ENTRY)
    assert kept == cache.load(DIGEST, "") == ENTRY
    del kept
    assert cache.load(DIGEST, "") is None


def test_another_users_files_are_not_trusted(monkeypatch):
    cache = Cache.open()
    cache.store(DIGEST, "", ENTRY)
    if os.geteuid() == 0:
        os.chown(cache._locate(DIGEST, "")[0], 12345, 12345)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)
    assert cache.load(DIGEST, "") is None


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir])
def test_something_else_in_an_entrys_place(make):
    cache = Cache.open()
    os.makedirs(cache.folder)
    make(cache._locate(DIGEST, "")[0], 0o600)
    assert cache.load(DIGEST, "") is None and cache.store(DIGEST, "", ENTRY) == ENTRY


def test_large_weights_are_verified_after_any_write_and_once_a_week(folder, monkeypatch):  # noqa: F811
    cache, sums, checksum = Cache.open(), [], cache_module.checksum
    cache.store(DIGEST, "", ENTRY)
    (path,) = folder.glob("*.plan")
    monkeypatch.setattr(cache_module, "checksum", lambda blobs: sums.append(1) or checksum(blobs))
    assert cache.load(DIGEST, "") == cache.load(DIGEST, "") == ENTRY and not sums
    overwrite(path, 1 << 20, b"x")
    assert cache.load(DIGEST, "") is None
    overwrite(path, 1 << 20, b"w")
    monkeypatch.setattr(cache_writer, "has_settled", lambda status: True)
    assert cache.load(DIGEST, "") == cache.load(DIGEST, "") == ENTRY and len(sums) == 2
    monkeypatch.setattr(cache_module, "_SEAL_LASTS", 0)
    assert cache.load(DIGEST, "") == ENTRY and len(sums) == 3


@pytest.mark.parametrize("source", [LARGE, lookup(TABLE[:1])], ids=["mapped", "copied"])
def test_a_live_session_outlasts_damage_to_its_entry(folder, source):  # noqa: F811
    first, second = Session(source), Session(source)
    for damage in (lambda path: os.truncate(path, 0), lambda path: path.write_bytes(b"\1" * path.stat().st_size)):
        damage(*folder.glob("*.plan"))
        assert first.run([[0]])["y"] == second.run([[0]])["y"] == Session(source).run([[0]])["y"] == 0
    shutil.rmtree(folder)
    assert first.run([[0]])["y"] == 0


@pytest.mark.parametrize("deed", ["clear", "evict", "replace", "rebuild"])
def test_nothing_of_ours_writes_into_a_mapped_entry(tmp_path, folder, monkeypatch, deed):  # noqa: F811
    """Cutting it short would kill a process that is in the middle of a run."""
    cache = Cache.open()
    mapped = cache.store(DIGEST, "", ENTRY)
    (path,) = folder.glob("*.plan")
    os.link(path, held := tmp_path / "held")
    if deed == "rebuild":
        overwrite(path, 0, b"damaged!")
        assert cache.load(DIGEST, "") is None
    content = held.read_bytes()
    if deed == "clear":
        with pytest.raises(SystemExit, match="0"):
            cli.main(["cache", "clear"])
    elif deed == "evict":
        monkeypatch.setattr(cache_files, "MOST_BYTES", 0)
        cache.store("b" * 64, "", ENTRY)
    else:
        cache.store(DIGEST, "", ENTRY if deed == "rebuild" else ENTRY._replace(weights=[memoryview(b"short")]))
    assert held.stat().st_nlink == 1 and held.read_bytes() == content
    assert mapped == ENTRY


def test_updated_weights_outlast_damage_to_the_entry_that_they_share(folder):  # noqa: F811
    proto = onnx.load_from_string(
        model("g (int64[n] i) => (float[n] y) { a = Gather(w, i)  b = Gather(v, i)  y = Add(a, b) }")
    )
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(TABLE + add, name) for add, name in enumerate("wv"))
    early, late = Session(proto.SerializeToString()), Session(proto.SerializeToString())
    early.update_weights({"v": TABLE * 2})
    os.truncate(*folder.glob("*.plan"), 0)
    late.update_weights({"v": TABLE * 3})
    check(early, TABLE * 3), check(late, TABLE * 4)


def test_a_large_model_replaced_with_its_size_and_time(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(LARGE)
    overwrite(path, 0, LARGE)
    old = check(Session(path))
    os.link(path, tmp_path / "link")  # which is no change
    old.resize({"i": (len(PLACES[0]),)})
    assert old.run(PLACES, outputs=["w"])["w"][1] == 1
    overwrite(path, 0, lookup(-TABLE))
    check(Session(path), -TABLE), check(old)
    with pytest.raises(ModelError, match="has changed"):
        old.update_weights({"w": TABLE})


def test_steps_on_numpy_outlast_their_file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(LARGE)
    session = Session(path, devices=["reference"])
    overwrite(path, 0, lookup(-TABLE))
    check(session)


def test_a_model_replaced_while_it_compiles_does_not_poison_the_cache(tmp_path, monkeypatch):
    (path := tmp_path / "model.onnx").write_bytes(LARGE)
    with monkeypatch.context() as patch:
        optimize = build.optimize
        patch.setattr(build, "optimize", lambda *given: overwrite(path, 0, lookup(-TABLE)) or optimize(*given))
        with pytest.raises(ModelError, match="has changed"):
            Session(path)
    check(Session(LARGE))


def test_a_copied_cache_serves_only_its_own_processor(tmp_path, folder, compiled, monkeypatch):  # noqa: F811
    check(Session(LARGE))
    monkeypatch.setenv("SPORELING_CACHE", str(shutil.copytree(folder.parent, tmp_path / "copy")))
    check(Session(LARGE))
    assert len(compiled) == 1
    monkeypatch.setattr(variant, "cpu_identity", lambda: "another")
    check(Session(LARGE))
    assert len(compiled) == 2


def test_the_command_shows_and_clears_only_what_is_ours(tmp_path, folder, capsys, monkeypatch):  # noqa: F811
    def command(*words):
        with pytest.raises(SystemExit) as end:
            cli.main(["cache", *words])
        assert end.value.code == 0
        return capsys.readouterr().out

    assert command() == f"{folder.parent}: 0 entries, 0 B\n" and not folder.parent.exists()
    monkeypatch.setattr(cache_writer, "has_settled", lambda status: True)
    (path := tmp_path / "[bold]model.onnx").write_bytes(AFFINE)
    session = Session(path)
    with monkeypatch.context() as patch:
        patch.setattr(cache_module, "_own_version", lambda: "older")
        Cache.open().store(DIGEST, "", ENTRY)
    (folder / f"{'b' * 24}-12345678.plan").write_text("damaged")
    report = json.loads(command("--json"))
    assert (report["folder"], report["bytes"]) == (str(folder.parent), sum(f.stat().st_size for f in folder.iterdir()))
    states = {entry["model"]: entry["state"] for entry in report["entries"]}
    assert states == {str(path): "current", "(unnamed)": "outdated", "(unknown)": "damaged"}
    assert str(path) in command()

    theirs = [folder / "trip.plan", folder / "2024-01.digest", folder / "draft.partial", folder.parent / "notes.txt"]
    for file in theirs:
        file.write_text("mine")
    (link := folder / f"{'c' * 24}-12345678.plan").symlink_to(path)
    assert "removed 3 entries" in command("clear")
    assert set(folder.parent.rglob("*")) == {folder, link, *theirs}
    assert session.run([[[1, 0, 0]]])["y"].tolist() == answer(path) == [[11, 22]]
