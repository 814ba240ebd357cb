"""Starting the worker, giving it a job, and telling an answer from a crash and from a hang."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from dataclasses import replace
from typing import Any

from opwright.backends.verdicts import Subject
from opwright.cli.errors import UsageError
from opwright.cli.selftest.jobs import Outcome, Status
from opwright.errors import OpwrightError

MARK = "opwright selftest answers: "

_SETTINGS = {"OPWRIGHT_CUDA": "1", "OPWRIGHT_EAGER": "0", "OPWRIGHT_TUNE": "0", "PYTHONIOENCODING": "utf-8"}
_LOG_LINES = 60  # a failed assertion on a GPU prints one for each thread
_START_SECONDS = 300
_END_SECONDS = 5
_POLL_SECONDS = 0.1


class _Silence(Exception):
    def __init__(self, status: Status, detail: str) -> None:
        self.outcome = Outcome(status, detail=detail)


class Supervisor:
    """A failure may leave the device unusable for the process, so the next job gets a new one."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._failed: list[str] = []
        self._worker: _Worker | None = None

    def start(self) -> Subject:
        self._worker = _Worker()
        try:
            answer = self._worker.ask({"device": self._device, "failed": self._failed}, _START_SECONDS)
        except _Silence as silence:
            raise OpwrightError(f"{self._device} could not be opened. {silence.outcome.detail}") from None
        if isinstance(answer, str):
            raise UsageError(f"{answer}.")
        return Subject(**answer)

    def run(self, table: str, name: str, seconds: float) -> Outcome:
        if self._worker is None:
            self.start()
        assert self._worker is not None
        try:
            answer = self._worker.ask({"table": table, "name": name, "seconds": seconds}, seconds)
            outcome = Outcome(Status(answer["status"]), answer["cells"], answer["detail"])
            if outcome.status.is_failure:
                outcome = replace(outcome, detail=f"{outcome.detail.strip()}\n{self._worker.log}")
        except _Silence as silence:
            outcome = silence.outcome
        if outcome.status.is_failure:
            self._failed.append(name)
            self.close()
        return outcome

    def close(self) -> None:
        if self._worker is not None:
            self._worker.end()
        self._worker = None


class _Worker:
    def __init__(self) -> None:
        # It imports what this process does, and nothing from the current folder besides.
        environment = os.environ | _SETTINGS | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-m", f"{__package__}.worker"]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment
        )
        self._is_busy = False
        self._answers: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._lines: deque[str] = deque(maxlen=_LOG_LINES)
        self._reader = threading.Thread(target=self._read, daemon=True)  # Windows cannot wait on a pipe for a time
        self._reader.start()

    @property
    def log(self) -> str:
        """The last that it has printed since the request."""
        return "\n".join(self._lines.copy())

    def ask(self, request: dict[str, Any], seconds: float) -> Any:
        assert self._process.stdin is not None
        self._lines.clear()
        self._is_busy, deadline = True, time.monotonic() + seconds
        with suppress(OSError):  # it has died, which is seen below
            self._process.stdin.write(f"{json.dumps(request)}\n".encode())
            self._process.stdin.flush()
        while True:
            if (status := self._process.poll()) is not None:
                self._reader.join(_END_SECONDS)  # its own children may keep the pipe open
            with suppress(queue.Empty):
                answer, self._is_busy = self._answers.get(timeout=_POLL_SECONDS), False
                return answer
            if status is not None:
                raise _Silence(Status.CRASHED, f"The process ended with the status {status}.\n{self.log}")
            if time.monotonic() > deadline:
                raise _Silence(Status.HUNG, f"There was no answer in {seconds:.0f} s.\n{self.log}")

    def end(self) -> None:
        """An idle worker leaves at the end of its input. One that is stuck in a driver may outlive even a kill."""
        assert self._process.stdin is not None
        with suppress(OSError):
            self._process.stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0 if self._is_busy else _END_SECONDS)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(_END_SECONDS)

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as output:
            for line in (raw.decode(errors="replace").rstrip() for raw in output):
                if line.startswith(MARK):
                    self._answers.put(json.JSONDecoder().raw_decode(line, len(MARK))[0])
                elif line:
                    self._lines.append(line)
