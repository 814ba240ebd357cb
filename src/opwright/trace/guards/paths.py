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

    @staticmethod
    def into(code: types.CodeType, use: Use = Use.NAMED) -> "Path":
        return Path(f"{code.co_filename}:{code.co_firstlineno}, in {code.co_name}: ", code.co_name, use)

    def then(self, suffix: str) -> "Path":
        return Path(self.place, self.text + suffix, self.use)

    def named(self, text: str) -> "Path":
        return Path(self.place, text, self.use)

    def at_most(self, use: Use) -> "Path":
        return Path(self.place, self.text, min(self.use, use))
