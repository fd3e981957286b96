"""Builds the function that tells whether the Python state that some code read is still the same."""

import gc
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE


class Read(NamedTuple):
    """A value, and an expression that reads it again."""

    source: str
    value: Any


class Guards:
    """Straight-line code that looks into dictionaries, so that it runs no property or hook."""

    def __init__(self) -> None:
        self._lines: dict[str, None] = {}  # in order, and each once
        self._variables: dict[str, str] = {}
        self._constants: dict[str, Any] = {}

    def constant(self, value: Any) -> str:
        self._constants[name := f"constant_{id(value)}"] = value
        return name

    def variable(self, source: str) -> str:
        if source.isidentifier():
            return source
        name = self._variables.setdefault(source, f"variable_{len(self._variables)}")
        self._lines[f"{name} = {source}"] = None
        return name

    def require(self, condition: str) -> None:
        self._lines[f"if not ({condition}): return None"] = None

    def same(self, source: str, value: Any) -> None:
        self.require(f"{source} is {self.constant(value)}")

    def equal(self, source: str, value: Any) -> None:
        self.require(f"{source} == {self.constant(value)}")

    def entry(self, table: Read, key: str) -> Read | None:
        """Looks into a dictionary. What it finds is the caller's to guard."""
        name = self.variable(table.source)
        if key in table.value:
            return Read(f"{name}[{key!r}]", table.value[key])
        self.require(f"{key!r} not in {name}")
        return None

    def own(self, owner: Read, key: str) -> Read | None:
        """Looks into an object's `__dict__`."""
        table = vars(owner.value)
        fixed = type(owner.value) is ModuleType
        return self.entry(
            Read(self.constant(table) if fixed else f"{owner.source}.__dict__", table), key
        )

    def inherited(self, cls: type, key: str, after: type | None = None) -> Read | None:
        """Looks into a class and its bases, or into those that follow `after`."""
        bases = cls.__mro__
        if not cls.__flags__ & _IMMUTABLE_TYPE:
            self.same(f"{self.constant(cls)}.__mro__", bases)
        for base in bases[bases.index(after) + 1 if after else 0 :]:
            table = vars(base)
            if not base.__flags__ & _IMMUTABLE_TYPE:
                (table,) = gc.get_referents(table)  # twice as quick as its read-only view
                if found := self.entry(Read(self.constant(table), table), key):
                    return found
            elif key in table:
                return Read(self.constant(table[key]), table[key])
        return None

    def function(self, parameters: str, result: str) -> Callable[..., Any]:
        """It returns `result` if every guard holds, and otherwise None."""
        body = "".join(f"  {line}\n" for line in [*self._lines, f"return {result}"])
        namespace = dict(self._constants)
        exec(f"def check({parameters}):\n try:\n{body} except Exception: return None", namespace)
        function: Callable[..., Any] = namespace.pop("check")
        return function
