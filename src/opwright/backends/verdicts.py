"""What `opwright selftest` found, kept for each device, driver and version of Opwright.

Format 1 is a JSON file for each such subject, named by a digest of the three:
`{"format": 1, "device": ..., "driver": ..., "version": ..., "works": true, "passed": [the names of cases]}`.
A file that cannot be read counts as no verdict, and the next self-test replaces it.
"""

import hashlib
import json
import os
from collections.abc import Callable, Collection
from dataclasses import asdict, dataclass, field
from functools import cache
from pathlib import Path

from opwright import config, host
from opwright.errors import OpwrightError
from opwright.matrix_instructions import MatrixInstruction
from opwright.runtime import sources

_FORMAT = 1
_MOST_BYTES = 1 << 20


def release() -> str:
    from importlib import metadata

    try:
        return metadata.version("opwright")
    except metadata.PackageNotFoundError:
        return "(not installed)"


@cache
def _version() -> str:
    """With the compiler's digest, since every commit between two releases has the same number."""
    return f"{release()} {(sources.digest() or '')[:12]}".strip()


@dataclass(frozen=True)
class Subject:
    """All that a verdict holds for."""

    device: str
    driver: str
    version: str = field(default_factory=_version)

    @property
    def path(self) -> Path:
        digest = hashlib.sha256(json.dumps([self.device, self.driver, self.version]).encode()).hexdigest()
        return config.selftest_directory() / f"{digest[:16]}.json"


@dataclass(frozen=True)
class Verdict:
    works: bool = False  # no case failed, other than optional ones
    passed: frozenset[str] = frozenset()


@dataclass
class _Trial:
    failed: Collection[str] | None = None  # None outside the self-test


_TRIAL = _Trial()


def proven(instructions: Collection[MatrixInstruction], subject: Callable[[], Subject]) -> frozenset[MatrixInstruction]:
    """Those that may be launched. Naming the subject takes some milliseconds, so it is left until it matters."""
    if _TRIAL.failed is not None:
        return frozenset(each for each in instructions if each.name not in _TRIAL.failed)
    verdict = verdict_on(subject()) if instructions and os.path.isdir(config.selftest_directory()) else Verdict()
    if verdict == Verdict():  # it has not run here
        return frozenset(each for each in instructions if each.is_proven)
    passed = verdict.passed if verdict.works else ()  # the case that failed may have used any of them
    return frozenset(each for each in instructions if each.name in passed)


def presume_passes(failed: Collection[str]) -> None:
    """For the self-test's own process, in which every case counts as passed until it has failed."""
    _TRIAL.failed = failed


def verdict_on(subject: Subject) -> Verdict:
    try:
        with host.when_free(lambda: subject.path.open("rb")) as file:
            content = json.loads(file.read(_MOST_BYTES))
    except (OSError, ValueError, RecursionError):
        return Verdict()
    match content:
        case {"works": bool(works), "passed": [*passed], **header} if header == _header(subject):
            return Verdict(works, frozenset(map(str, passed)))
    return Verdict()


def remember(subject: Subject, verdict: Verdict) -> None:
    """The file is replaced whole or not at all."""
    path, content = subject.path, {**_header(subject), "works": verdict.works, "passed": sorted(verdict.passed)}
    unfinished = path.with_suffix(f".{os.getpid()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8", newline="\n")
            host.when_free(lambda: os.replace(unfinished, path))
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise OpwrightError(
            f"the verdict cannot be kept in {path.parent} ({error.strerror}). Name another folder in "
            "OPWRIGHT_SELFTEST_DIR."
        ) from None


def _header(subject: Subject) -> dict[str, object]:
    return {"format": _FORMAT, **asdict(subject)}
