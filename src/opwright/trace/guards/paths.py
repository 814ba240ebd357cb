"""How the search came to a value: for messages, and for how sure it is that the value is used."""

import enum
import types
from dataclasses import dataclass


class Use(enum.IntEnum):
    POSSIBLE = 0  # what cannot be guarded is passed over
    LIKELY = 1  # data that cannot be guarded is refused, and a function is searched only once it is entered
    NAMED = 2  # the code names the value, and everything is searched at once


@dataclass(frozen=True)
class Path:
    place: str
    text: str  # as the user would write it
    use: Use = Use.NAMED
    is_idle: bool = False  # it leads through a helper that has not run, so nothing on it is refused yet

    @staticmethod
    def into(code: types.CodeType, use: Use = Use.NAMED, is_idle: bool = False) -> "Path":
        return Path(f"{code.co_filename}:{code.co_firstlineno}, in {code.co_name}: ", code.co_name, use, is_idle)

    def then(self, suffix: str) -> "Path":
        return Path(self.place, self.text + suffix, self.use, self.is_idle)

    def named(self, text: str) -> "Path":
        return Path(self.place, text, self.use, self.is_idle)

    def at_most(self, use: Use) -> "Path":
        return Path(self.place, self.text, min(self.use, use), self.is_idle)

    def idle(self) -> "Path":
        return Path(self.place, self.text, self.use, True)
