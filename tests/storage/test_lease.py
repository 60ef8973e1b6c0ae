import contextlib
import errno
import functools
import os
import pickle
import shutil
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from keystitch import KeystitchError, storage
from keystitch.storage import fences
from keystitch.storage.lease import Busy, Lease, Lost, holding


@pytest.fixture(params=["local", pytest.param("s3", marks=pytest.mark.engines)])
def folder(request, tmp_path):
    if request.param == "local":
        return str(tmp_path)
    request.getfixturevalue("s3")
    return f"s3://bucket/{uuid.uuid4().hex}"


def test_a_conditional_write_never_replaces(folder):
    assert [storage.create_json(f"{folder}/a.json", number) for number in (1, 2)] == [True, False]
    assert storage.read_json(f"{folder}/a.json") == 1


def test_a_live_holder_keeps_others_out_and_a_finished_one_does_not(folder):
    with holding(folder, 3), pytest.raises(Busy, match="is at work"):
        Lease(folder, 3).take()
    with holding(folder, 3) as lease:
        lease.check()


def test_of_many_who_find_the_holder_dead_one_takes_over(folder):
    dead = Lease(folder, 1)
    dead.take()

    def contend(_):
        with contextlib.suppress(Busy):
            (lease := Lease(folder, 600)).take()
            return lease

    with ThreadPoolExecutor(4) as pool:
        attempts = [pool.submit(contend, number) for number in range(4)]
        while not all(attempt.done() for attempt in attempts):  # a latecomer waits for the winner's beat
            time.sleep(0.1)
            winners = [attempt.result() for attempt in attempts if attempt.done() and attempt.result()]
            for winner in winners:
                winner.check()
    assert len([attempt for attempt in attempts if attempt.result()]) == 1
    with pytest.raises(KeystitchError, match="another took over"):
        dead.check()


@pytest.mark.parametrize("handler", [signal.default_int_handler, signal.SIG_IGN], ids=["terminal", "background"])
def test_a_holder_that_has_lost_the_lease_is_interrupted(tmp_path, request, handler):
    request.addfinalizer(functools.partial(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handler)))
    with pytest.raises(KeystitchError, match="another took over"), holding(str(tmp_path), 1) as lease:
        storage.create_json(f"{tmp_path}/{lease.number + 1:09}.json", {})
        time.sleep(60)


def test_a_folder_needs_no_hard_links(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EOPNOTSUPP, "Operation not supported")

    monkeypatch.setattr(os, "link", refuse)
    test_a_conditional_write_never_replaces(str(tmp_path / "files"))
    with holding(str(tmp_path / "lease"), 0.6), pytest.raises(Busy):
        Lease(str(tmp_path / "lease"), 0.6).take()


def test_a_holder_that_died_before_it_wrote_its_name_is_outwaited(tmp_path):
    (tmp_path / "000000001.json").touch()
    with holding(str(tmp_path), 0.2) as lease:
        assert lease.number == 2


def test_a_former_holder_can_neither_write_nor_remove(folder):
    storage.write_bytes(kept := f"{folder}/kept", b"new")
    (former := Lease(f"{folder}/lease", 0.1)).take()
    with fences.enforcing((former.fence,)):
        with pytest.raises(Lost), storage.writing(kept) as file:  # it is paused in the middle of a write
            file.write(b"stale")
            with fences.enforcing(()):
                Lease(f"{folder}/lease", 600).take()
        before = storage.children(f"{folder}/lease")
        for change in (lambda: storage.remove(kept), lambda: storage.copy(kept, f"{folder}/a/b"), former.check):
            with pytest.raises(Lost):
                change()
    assert storage.read_bytes(kept) == b"new" and storage.children(folder) == ["kept", "lease"]
    assert storage.children(f"{folder}/lease") == before


def test_a_folder_that_was_deleted_and_begun_again_is_not_the_former_holders(tmp_path):
    (former := Lease(str(tmp_path / "lease"), 600)).take()
    shutil.rmtree(tmp_path / "lease")
    with holding(str(tmp_path / "lease"), 600) as lease, pytest.raises(Lost):
        assert lease.number == former.number
        former.check()


def test_a_worker_writes_only_as_long_as_its_command_holds_the_lease(tmp_path):
    def work():
        with fences.enforcing(pickle.loads(handed)):
            storage.write_bytes(str(tmp_path / "shard"), b"")

    with holding(str(tmp_path / "lease"), 600):
        handed = pickle.dumps(fences.current())
        work()
    with pytest.raises(Lost):
        work()
