"""What fusion did, for the user."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple


class Entry(NamedTuple):
    where: str  # a module's name in the model, or a node's in the graph
    what: str  # the pattern that was fused, or why it was left


@dataclass
class Report:
    """Pass one as `report`, and print it afterwards."""

    fused: list[Entry] = field(default_factory=list)
    left: list[Entry] = field(default_factory=list)

    def __str__(self) -> str:
        lines = []
        for title, entries in (("Fused", self.fused), ("Left", self.left)):
            groups = defaultdict(list)
            for where, what in entries:
                groups[what].append(where or "the model itself")
            lines.append(f"{title}: {len(entries)}")
            for what, places in groups.items():
                shown = ", ".join(places[:2]) + (", ..." if len(places) > 2 else "")
                lines.append(f"{len(places):5} {what} ({shown})")
        return "\n".join(lines)


class Line:
    """A report's entry for one place, which calls of the model keep true."""

    def __init__(self, report: Report, where: str) -> None:
        self._report, self._where = report, where
        self._entries: list[Entry] = []
        self._entry: Entry | None = None

    def say(self, fused: bool, what: str) -> None:
        entries = self._report.fused if fused else self._report.left
        if entries is not self._entries or self._entry != (self._where, what):
            self._entries[:] = [entry for entry in self._entries if entry is not self._entry]
            self._entries, self._entry = entries, Entry(self._where, what)
            entries.append(self._entry)
