import contextlib
import functools
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from keystitch import KeystitchError, storage
from keystitch.storage.lease import Busy, Lease, holding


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
