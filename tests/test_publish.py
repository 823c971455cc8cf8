"""OUT holds the earlier export or the new one, whole, whatever happens."""

import json
import multiprocessing
import os
import shutil
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from checkpoints import edit_json, edit_tensors
from folders import contents, copy, refusal
from processes import (
    Job,
    at,
    command,
    limit_file_size,
    linux_only,
    measured,
    no_exchange,
    obey_permissions,
    pause,
    send,
)

import mobius
from mobius.exporter import publish, writer

pytestmark = linux_only
OLD, NEW = "llama-16", "qwen2-16"


@pytest.fixture(scope="module")
def packages(case, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp("package") for name in (OLD, NEW)}
    for name, folder in folders.items():
        mobius.export(case(name), folder)
    return folders


@pytest.fixture
def out(tmp_path):
    (tmp_path / "exports").mkdir()
    return tmp_path / "exports" / "out"


@pytest.fixture
def earlier(packages, out):
    shutil.copytree(packages[OLD], out)


@pytest.fixture
def holds(packages):
    """Which of the two exports a folder is, byte for byte."""
    return lambda out: next((name for name, folder in packages.items() if contents(folder) == contents(out)), None)


@pytest.fixture
def broken(case, tmp_path):
    """A checkpoint whose fault shows only while it is written."""
    model = copy(case, NEW, tmp_path)
    edit_tensors(model, lambda tensors: tensors["lm_head.weight"][-1].fill_(torch.nan))
    return model


def beside(out):
    return sorted(path.name for path in out.parent.iterdir() if path != out)


def fails(model, out, said):
    with pytest.raises(mobius.MobiusError, match=said):
        mobius.export(model, out)


@pytest.mark.parametrize("exchange", [True, False])
@pytest.mark.parametrize("before", ["absent", "empty", "an export", "an export that lost a file", "browsed"])
def test_out_is_replaced_as_a_whole(case, packages, out, holds, monkeypatch, before, exchange):
    if not exchange:
        monkeypatch.setattr(publish, "_exchange", lambda first, second: False)
    if before == "empty":
        out.mkdir()
    elif before != "absent":
        shutil.copytree(packages[OLD], out)
        edit_json(out / "mobius.json", files=[*contents(out), "extra.bin"])
        if before != "an export that lost a file":
            (out / ("extra.bin" if before == "an export" else ".DS_Store")).touch()
    summary = mobius.export(case(NEW), out)
    assert (holds(out), beside(out)) == (NEW, [])
    assert sorted(summary.files) == sorted(contents(out)) == json.loads((out / "mobius.json").read_text())["files"]


def test_another_process_writes_identical_bytes(case, out, holds, monkeypatch):
    assert measured("export", case(NEW), out, PYTHONHASHSEED="7", TZ="Asia/Tokyo", LC_ALL="C")["code"] == 0
    assert holds(out) == NEW
    for cores in (1, 16):
        monkeypatch.setattr(os, "cpu_count", lambda cores=cores: cores)
        mobius.export(case(NEW), out.with_name(f"on {cores}"))
        assert holds(out.with_name(f"on {cores}")) == NEW


def folder_in_place_of_a_file(out):
    (out / "model.onnx").unlink()
    (out / "model.onnx").mkdir()
    (out / "model.onnx" / "notes.txt").write_text("mine")


FOREIGN = {
    "a file of the user's": lambda out: (out / "notes.txt").write_text("mine"),
    "a hidden file": lambda out: (out / ".env").write_text("mine"),
    "a folder in place of a file": folder_in_place_of_a_file,
    "no record": lambda out: (out / "mobius.json").unlink(),
    "a damaged record": lambda out: os.truncate(out / "mobius.json", 40),
    "a later format": lambda out: edit_json(out / "mobius.json", format_version=2),
    "another program's record": lambda out: edit_json(out / "mobius.json", drop=["source", "options", "versions"]),
    "a record with no list": lambda out: edit_json(out / "mobius.json", files=" ".join(contents(out))),
    "a record with an odd list": lambda out: edit_json(out / "mobius.json", files=[{}, [], None, "*"]),
    "a pipe for a record": lambda out: ((out / "mobius.json").unlink(), os.mkfifo(out / "mobius.json")),
}


@pytest.mark.parametrize("kind", FOREIGN)
def test_anything_else_is_never_deleted(case, earlier, out, kind):
    FOREIGN[kind](out)
    before = contents(out)
    assert "no readable mobius.json lists" in refusal(case(NEW), out)
    assert contents(out) == before


def test_a_file_put_there_during_the_export_is_kept(case, earlier, out, holds, monkeypatch):
    write_model = writer.write_model
    monkeypatch.setattr(writer, "write_model", lambda *given: (write_model(*given), (out / "notes.txt").touch()))
    assert "notes.txt" in refusal(case(NEW), out)
    (out / "notes.txt").unlink()
    assert holds(out) == OLD


@pytest.mark.parametrize("where", ["model", "model/onnx", ".", "link", "link/onnx", "exports/../model"])
def test_out_may_not_overlap_the_checkpoint(case, out, tmp_path, where):
    model = copy(case, NEW, tmp_path)
    (tmp_path / "link").symlink_to(model)
    with pytest.raises(mobius.Refused, match="overlaps the checkpoint"):
        mobius.export(model, tmp_path / where)
    assert contents(model) == contents(case(NEW))


def test_a_file_in_the_way_and_the_current_folder(case, out, monkeypatch):
    out.write_text("mine")
    for target in (out, out / "a" / "b"):
        with pytest.raises(mobius.Refused, match=f"{out} is not a folder"):
            mobius.export(case(NEW), target, dry_run=True)
    out.unlink()
    monkeypatch.chdir(out.parent)
    assert "the current folder" in refusal(case(NEW), Path())


def test_a_link_in_place_of_the_staging_folder_is_not_followed(case, out, tmp_path):
    (tmp_path / "mine" / "new").mkdir(parents=True)
    out.with_name(".out.mobius").symlink_to(tmp_path / "mine")
    assert "in the way" in refusal(case(NEW), out)
    assert (tmp_path / "mine" / "new").exists()


@pytest.mark.parametrize("target_exists", [True, False])
def test_a_link_stays_and_its_target_is_replaced(case, packages, out, holds, tmp_path, target_exists):
    if target_exists:
        shutil.copytree(packages[OLD], out)
    (tmp_path / "current").symlink_to(out)
    mobius.export(case(NEW), tmp_path / "current")
    assert ((tmp_path / "current").readlink(), holds(out), beside(out)) == (out, NEW, [])


@pytest.mark.parametrize("name", ["x" * 255, "模" * 85, os.fsdecode(b"caf\xe9")], ids=["long", "long CJK", "not UTF-8"])
def test_any_name_that_the_file_system_takes(case, out, holds, name):
    out = out.with_name(name)
    for model in (OLD, NEW):
        mobius.export(case(model), out)
    assert (holds(out), beside(out)) == (NEW, [])


def test_a_name_that_it_does_not_take(case, out):
    fails(case(NEW), out.with_name("x" * 256), "too long")
    assert beside(out) == []


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize("umask", [0o022, 0o002, 0o077], ids=oct)
def test_permissions_follow_the_umask(case, out, umask):
    assert command("export", case(NEW), out, faults=[partial(os.umask, umask)]).code == 0
    assert (mode(out), set(map(mode, out.iterdir()))) == (0o777 & ~umask, {0o666 & ~umask})


def test_a_private_folder_stays_private(case, earlier, out):
    out.chmod(0o700)
    mobius.export(case(NEW), out)
    assert mode(out) == 0o700


@pytest.mark.parametrize("which", [".", ".."])
def test_a_read_only_place(case, earlier, out, holds, which):
    (out / which).chmod(0o555)
    result = command("export", case(NEW), out, faults=[obey_permissions])
    assert result.code == 2 and "You may not write in" in result.stderr
    assert (holds(out), beside(out)) == (OLD, [])


def test_a_dry_run_or_a_failure_makes_no_folder(case, broken, out, holds):
    deep = out / "a" / "b"
    mobius.export(case(NEW), deep, dry_run=True)
    fails(broken, deep, "NaN")
    assert list(out.parent.iterdir()) == []
    mobius.export(case(NEW), deep)
    assert holds(deep) == NEW


def test_free_space_is_checked_first(case, earlier, out, holds, monkeypatch):
    usage = shutil.disk_usage(out)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage._replace(free=100_000))
    monkeypatch.delattr(writer.ir, "save")
    assert "MB free" in refusal(case(NEW), out)
    assert holds(out) == OLD


def test_a_disk_that_fills_up(case, earlier, out, holds):
    result = command("export", case(NEW), out, faults=[partial(limit_file_size, 200_000)])
    assert result.code == 1 and "File too large" in result.stderr
    assert (holds(out), beside(out)) == (OLD, [])


@pytest.mark.parametrize(("owner", "name"), [(Path, "write_bytes"), (os, "fsync")], ids=["last files", "flush"])
def test_a_disk_that_fills_up_late(case, earlier, out, holds, monkeypatch, owner, name):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(owner, name, full)
    fails(case(NEW), out, "No space left")
    assert (holds(out), beside(out)) == (OLD, [])


# The point, whether the system can swap two folders, and what OUT holds once all is cleared up.
POINTS = [
    ("locked", True, OLD),
    ("writing weights", True, OLD),
    ("writing small files", True, OLD),
    ("before the swap", True, OLD),
    ("after the swap", True, NEW),
    ("deleting the old", True, NEW),
    ("old moved aside", False, OLD),
    ("new moved in", False, NEW),
    ("deleting the old", False, NEW),
]


def stopped(model, out, point, exchange, number):
    faults = [*([] if exchange else [no_exchange]), partial(at, point, partial(send, number))]
    return command("export", model, out, faults=faults).code


@pytest.mark.parametrize(("point", "exchange", "expected"), POINTS)
def test_sigkill(case, broken, earlier, out, holds, point, exchange, expected):
    assert stopped(case(NEW), out, point, exchange, signal.SIGKILL) == -signal.SIGKILL
    assert holds(out) == (None if point == "old moved aside" else expected)
    assert beside(out) == [".out.mobius"]
    fails(broken, out, "NaN")  # even a run that fails restores and clears
    assert (holds(out), beside(out)) == (expected, [])


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 1), (signal.SIGTERM, 143)], ids=["SIGINT", "SIGTERM"])
@pytest.mark.parametrize(("point", "exchange", "expected"), POINTS)
def test_interrupt(case, earlier, out, holds, point, exchange, expected, number, code):
    assert stopped(case(NEW), out, point, exchange, number) == code
    assert (holds(out), beside(out)) == (expected, [])


def test_the_earlier_export_returns_into_a_folder_that_a_script_made_again(case, broken, earlier, out, holds):
    stopped(case(NEW), out, "old moved aside", False, signal.SIGKILL)
    out.mkdir()
    fails(broken, out, "NaN")
    assert (holds(out), beside(out)) == (OLD, [])


def test_half_of_an_earlier_export_never_returns(case, broken, earlier, out):
    stopped(case(NEW), out, "deleting the old", False, signal.SIGKILL)
    shutil.rmtree(out)
    fails(broken, out, "NaN")
    assert list(out.parent.iterdir()) == []


def test_a_program_keeps_its_own_signal_handling(case, out, holds):
    before = signal.getsignal(signal.SIGTERM)
    mobius.export(case(OLD), out)
    assert signal.getsignal(signal.SIGTERM) == before
    with ThreadPoolExecutor() as pool:
        pool.submit(mobius.export, case(NEW), out).result()
    assert holds(out) == NEW


@pytest.fixture
def paused():
    """Starts an export and waits until it is at `point`. Returns a function that lets it finish."""
    jobs = []

    def start(model, out, point):
        ours, theirs = multiprocessing.Pipe()
        jobs.append(job := Job("export", model, out, faults=[partial(at, point, partial(pause, theirs))]))
        assert ours.poll(60)
        return lambda: (ours.send("go on"), job.wait())[1]

    yield start
    for job in jobs:
        job.process.kill()  # one that a failed test left waiting


def test_a_second_export_leaves_the_first_alone(case, earlier, out, holds, paused):
    finish = paused(case(NEW), out, "writing weights")
    fails(case(OLD), out, "Another export is writing")
    mobius.export(case(OLD), out.with_name("other"))
    assert (finish().code, holds(out), beside(out)) == (0, NEW, ["other"])


def test_a_lock_file_that_was_removed_is_no_lock(case, out, holds, paused):
    """The second export opens the first one's lock file, and gets to lock it only when a third is at work."""
    first = paused(case(OLD), out, "writing weights")
    second = paused(case(OLD), out, "before locking")
    assert first().code == 0
    third = paused(case(NEW), out, "writing weights")
    assert "Another export is writing" in second().stderr
    assert (third().code, holds(out), beside(out)) == (0, NEW, [])


def test_many_exports_at_once(case, out, holds):
    jobs = [Job("export", case(name), out) for name in (OLD, NEW) * 3]
    results = [job.wait() for job in jobs]
    assert all(result.code == 0 or "Another export is writing" in result.stderr for result in results)
    assert holds(out) in (OLD, NEW) and beside(out) == []
