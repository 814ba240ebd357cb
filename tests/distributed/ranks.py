"""Runs a test's body in real processes on loopback. The processes are kept between tests; each gets a new group."""

import functools
import multiprocessing
import os
import runpy
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from needs import GLOO_ON_LOOPBACK

PATIENCE = 300  # Seconds after which a silent rank counts as hung.
DIED = 17  # The exit code of a rank that a test has told to die.

_workers = {}


def on_ranks(*sizes):
    """Runs the test, which takes `size`, on every rank of a gloo group of each of these sizes."""

    def decorate(body):
        @pytest.mark.parametrize("size", sizes)
        @functools.wraps(body)
        def test(**arguments):
            _run(body.__code__.co_filename, body.__name__, arguments)

        return test

    return decorate


def _run(path, name, arguments):
    ranks = range(arguments["size"])
    with tempfile.TemporaryDirectory() as directory:
        for rank in ranks:
            if rank not in _workers:
                _workers[rank] = _start(rank)
            _workers[rank][1].send((path, name, arguments, Path(directory, "store").as_uri()))
        failures = {rank: failure for rank in ranks if (failure := _outcome(rank))}
        for rank in set(ranks) & set(_workers):
            if failures:
                _workers.pop(rank)[0].kill()
            else:
                _workers[rank][1].send("leave")
                _workers[rank][1].recv()
    if failures:
        pytest.fail("\n".join(f"rank {rank}: {failure}" for rank, failure in failures.items()), pytrace=False)


def _start(rank):
    context = multiprocessing.get_context("spawn" if sys.platform == "win32" else "forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo"])  # Imported once, not by each rank.
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(rank, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours


def _outcome(rank):
    process, pipe = _workers[rank]
    if not pipe.poll(PATIENCE):
        return "hung"
    try:
        return pipe.recv()
    except EOFError:
        del _workers[rank]
        process.join()
        return None if process.exitcode == DIED else f"exited with code {process.exitcode}"


def _serve(rank, pipe):
    os.environ.update(GLOO_ON_LOOPBACK)
    os.environ.pop("OPWRIGHT_CHECK_COLLECTIVES", None)
    torch.set_num_threads(1)
    load = functools.cache(runpy.run_path)
    while True:
        path, name, arguments, store = pipe.recv()
        try:
            body = load(path)[name].__wrapped__
            dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=arguments["size"], rank=rank)
            torch.manual_seed(0)
            body(**arguments)
        except BaseException:
            pipe.send(traceback.format_exc())
            return  # Closes this rank's sockets, so that the others fail at once.
        pipe.send(None)
        pipe.recv()  # The group stays up until every rank has finished.
        dist.destroy_process_group()
        pipe.send(None)
