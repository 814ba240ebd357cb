"""A process that checks cases, so that a crash or a hang is a finding like any other, and can be shrunk."""

import importlib
import multiprocessing
import signal
import traceback

_PATIENCE = 300  # seconds
_CASES_PER_PROCESS = 1000  # loaded kernels are never freed


class Checker:
    """`kernels` is as for pytest's option of that name, and `bug` names one of planted.py's."""

    def __init__(self, device="cpu", kernels=None, bug=None):
        self._arguments = device, kernels, bug
        self._process, self._checked = None, 0

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self._process is not None:
            self._process.kill()
            self._process.join()
            self._process = None

    def faults(self, case):
        self._checked += 1
        if self._checked % _CASES_PER_PROCESS == 0:
            self.__exit__()
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
            self._process.start()
            theirs.close()
        self._pipe.send(case)
        try:
            if self._pipe.poll(_PATIENCE):
                return self._pipe.recv()
            fault = f"it did not finish in {_PATIENCE} s"
        except (EOFError, ConnectionError):
            self._process.join()
            code = self._process.exitcode
            fault = (
                f"the process died of {signal.Signals(-code).name}" if code < 0 else f"the process exited with {code}"
            )
        self.__exit__()
        return [fault]


def _serve(pipe, device, kernels, bug):
    from fuzz.comparison import faults_of

    if device == "ocl":
        importlib.import_module("opwright.ocl")
    if kernels:
        importlib.import_module("staging").stage_through(kernels)
    if bug:
        importlib.import_module("opwright.runtime.sources").digest = lambda: None  # no plan is read or kept on disk
        importlib.import_module("fuzz.planted").BUGS[bug]()
    while True:
        try:
            case = pipe.recv()
        except EOFError:
            return
        try:
            pipe.send(faults_of(case, device))
        except Exception:
            pipe.send([traceback.format_exc()])
