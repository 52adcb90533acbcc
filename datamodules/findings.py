"""What a look at the data turned up, gathered so that the user hears all of it at once."""

from lit_tasks.console import say
from lit_tasks.errors import UserError

_MOST_WARNINGS_PRINTED = 50


class Findings:
    """Faults, which stop the run unless they are skipped, and warnings and notes, which do not.

    Attributes:
        skipped: The faults that were skipped on request, for the report.
        notes: Everything else that the user was told, for the report.
    """

    def __init__(self, lists_all: str = "the run's report", quiet: bool = False) -> None:
        self._lists_all, self._quiet = lists_all, quiet
        self.skipped: list[str] = []
        self.notes: list[str] = []
        self._faults: list[str] = []
        self._warnings = 0

    def _say(self, message: str) -> None:
        if not self._quiet:
            say(message)

    def fault(self, message: str) -> None:
        self._faults.append(message)

    def note(self, message: str) -> None:
        self.notes.append(message)
        self._say(message)

    def warn(self, message: str) -> None:
        self.notes.append(f"Warning: {message}")
        self._warnings += 1
        if self._warnings <= _MOST_WARNINGS_PRINTED:
            self._say(self.notes[-1])
        elif self._warnings == _MOST_WARNINGS_PRINTED + 1:
            self._say(f"There are further warnings; {self._lists_all} lists them all.")

    def warn_of_many(self, messages: list[str], printed: int) -> None:
        """Print the first few of one kind, so that they do not bury the other kinds."""
        for message in messages[:printed]:
            self.warn(message)
        if rest := messages[printed:]:
            self.notes += [f"Warning: {message}" for message in rest]
            self._say(f"The same goes for {len(rest)} more; {self._lists_all} lists them all.")

    def settle(self, skip: bool) -> None:
        """Stop with every fault found so far, or with `skip`, say that they are left out."""
        faults, self._faults = self._faults, []
        lines = "".join(f"\n  {fault}" for fault in faults)
        if faults and not skip:
            raise UserError(
                f"The data has {len(faults)} problem(s):{lines}\nFix them, or leave them out with --data.skip_bad true."
            )
        if faults:
            self.skipped += faults
            self._say(f"Skipping {len(faults)} input(s):{lines}")
