"""A fork while another thread holds a lock, and Ctrl-C while workers are being started."""

import pytest

pytestmark = pytest.mark.extras

FORK_WHILE_HELD = """
import os, signal, threading
from concurrent.futures import ThreadPoolExecutor

def fork_while_held(locks, use):
    with ThreadPoolExecutor(1) as other:
        for lock in locks:
            other.submit(lock.acquire).result()
        if not (child := os.fork()):
            signal.alarm(60)
            print(use(), flush=True)
            os._exit(0)
        os.waitpid(child, 0)
        for lock in locks:
            other.submit(lock.release).result()
"""


def output(process):
    out, err = process.communicate(timeout=120)
    assert process.returncode == 0, err
    return out.split()


def test_a_fork_loads_although_every_lock_of_our_classes_was_held(script):
    code = """
import functools, gc, numpy as np, shardloader as sl
from shardloader.memory import stamps

def count():
    return len(list(sl.load("a.npy", 2, transform=dict, workers=0)))

np.save("a.npy", np.zeros((8, 4096)))
count()
properties = [one for one in gc.get_objects() if type(one) is functools.cached_property]
ours = [one for one in properties if one.func.__module__.startswith("shardloader")]
fork_while_held([stamps._lock, *(one.lock for one in ours if hasattr(one, "lock"))], count)
"""
    assert output(script(FORK_WHILE_HELD + code)) == ["4"]


def test_a_fork_decodes_sound_although_the_lock_of_soundfile_was_held(script):
    code = """
import numpy as np, soundfile, shardloader as sl

def samples():
    (batch,) = sl.load(sl.Files("a.wav"), 1, fields={"x": sl.Audio("data")}, workers=0)
    return batch["x"].size

soundfile.write("a.wav", np.zeros(50), 8000)
samples()
fork_while_held([soundfile.SoundFile._sf_error_lock], samples)
"""
    assert output(script(FORK_WHILE_HELD + code)) == ["50"]


def test_a_fork_does_not_wait_for_the_prefetch_thread_of_its_parent(script):
    code = """
from shardloader import WorkerError, pipes

def go_on():
    try:
        list(cursor)
    except WorkerError as error:
        return "parent process" in str(error)

next(cursor := iter(pipes.iterable(range(9)).prefetch(2)))
fork_while_held([], go_on)
print(len(list(cursor)))
"""
    assert output(script(FORK_WHILE_HELD + code)) == ["True", "8"]


@pytest.mark.parametrize(
    ("workers", "start"),
    [("auto", "threading.Thread.start"), ((1, 1), "subprocess.Popen.__init__")],
)
def test_a_start_is_completed_before_ctrl_c_is_raised(script, workers, start):
    code = f"""
import signal, subprocess, threading, numpy as np, psutil, shardloader as sl

original, steps = {start}, []

def interrupted(*args, **keywords):
    {start} = original
    original(*args, **keywords)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    steps.append("completed")

{start} = interrupted
signal.signal(signal.SIGINT, signal.default_int_handler)
with sl.load(np.arange(8), 2, workers={workers!r}) as loader:
    try:
        list(loader)
    except KeyboardInterrupt:
        print(*steps, len(psutil.Process().children()))
"""
    assert output(script(code)) == ["completed", "0"]
