"""The errors that users see."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    """What is wrong, and what to do about it."""

    cause: str
    fix: str

    def __str__(self) -> str:
        return f"{self.cause}\n  Fix: {self.fix}"


class MobiusError(Exception):
    """Every failure that mobius reports. `problems` holds each cause with its fix."""

    exit_code = 1

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class Refused(MobiusError):
    """The input or the options cannot give a right result. Raised before anything is written."""

    exit_code = 2


def refuse_any(problems: Iterable[Problem]) -> None:
    """Raise `Refused` with all the distinct problems, if there are any."""
    if distinct := dict.fromkeys(problems):
        raise Refused(*distinct)
