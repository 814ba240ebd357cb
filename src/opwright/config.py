"""Every setting. Each is an environment variable, which is read when it is needed and checked here."""

import os
from collections.abc import Collection
from enum import StrEnum
from pathlib import Path

from opwright.errors import OpwrightError


class Schedules(StrEnum):
    CPU = "cpu"
    GPU = "gpu"


class Fallback(StrEnum):
    WARN = "warn"
    ERROR = "error"
    SILENT = "silent"


def runs_eagerly() -> bool:
    return _flag("OPWRIGHT_EAGER")


def uses_cuda() -> bool | None:
    """None leaves it to the self-test's verdict."""
    return _flag_if_set("OPWRIGHT_CUDA")


def checks_collectives() -> bool | None:
    """None leaves it to the back end."""
    return _flag_if_set("OPWRIGHT_CHECK_COLLECTIVES")


def uses_huge_pages() -> bool:
    return _flag("OPWRIGHT_HUGE_PAGES", default=True)


def recycles_memory() -> bool:
    return _flag("OPWRIGHT_RECYCLE", default=True)


def cache_directory() -> Path:
    import platformdirs

    return _path("OPWRIGHT_CACHE_DIR") or platformdirs.user_cache_path("opwright", appauthor=False)


def cache_bytes() -> int:
    text = _text("OPWRIGHT_CACHE_MIB") or "512"
    if not text.isdecimal():
        raise OpwrightError(f"OPWRIGHT_CACHE_MIB={text!r} is not a whole number. Give a size in MiB, such as 512.")
    return int(text) << 20


def chosen_tuning_file() -> Path | None:
    return _path("OPWRIGHT_TUNING_FILE")


def tuning_file() -> Path:
    import platformdirs

    return chosen_tuning_file() or platformdirs.user_data_path("opwright", appauthor=False) / "tuning.json"


def tuning_seconds() -> float | None:
    """For each call that is tuned, or None if none is."""
    if not _flag("OPWRIGHT_TUNE"):
        return None
    text = _text("OPWRIGHT_TUNE_SECONDS") or "10"
    if not text.replace(".", "", 1).isdecimal():
        raise OpwrightError(f"OPWRIGHT_TUNE_SECONDS={text!r} is not a number of seconds. Set one, such as 10.")
    return float(text)


def selftest_directory() -> Path:
    import platformdirs

    return _path("OPWRIGHT_SELFTEST_DIR") or platformdirs.user_data_path("opwright", appauthor=False) / "selftest"


def keeps_to_avx2() -> bool:
    return bool(_choice("OPWRIGHT_CPU", ["avx2"]))


def opencl_devices() -> list[str]:
    """Numbers, or parts of names."""
    return [part.strip() for part in _text("OPWRIGHT_DEVICE").split(",") if part.strip()]


def opencl_schedules() -> Schedules | None:
    chosen = _choice("OPWRIGHT_SCHEDULES", list(Schedules))
    return Schedules(chosen) if chosen else None


def fallback() -> Fallback:
    return Fallback(_choice("OPWRIGHT_FALLBACK", list(Fallback)) or Fallback.WARN)


def _text(name: str) -> str:
    return os.environ.get(name, "").strip()


def _flag(name: str, default: bool = False) -> bool:
    text = _text(name).lower()
    return text not in ("0", "false", "no", "off") if text else default


def _flag_if_set(name: str) -> bool | None:
    return _flag(name) if _text(name) else None


def _path(name: str) -> Path | None:
    return Path(text).expanduser() if (text := os.environ.get(name)) else None


def _choice(name: str, options: Collection[str]) -> str:
    text = _text(name)
    if text and text.lower() not in options:
        raise OpwrightError(f"{name} is {text!r}, but must be one of {', '.join(options)}. Correct it, or unset it.")
    return text.lower()
