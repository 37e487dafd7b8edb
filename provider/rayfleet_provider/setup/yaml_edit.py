"""Edits YAML as text, so that whatever is not edited stays as it was written, comments included."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import yaml

from rayfleet.specs.fields import FieldPath


@dataclass(frozen=True)
class _Entry:
    """One `key: value` of a mapping. Positions are offsets into the text."""

    key: str
    start: int
    key_end: int
    end: int
    column: int
    in_flow: bool
    value: Any


def render(fields: dict[str, Any], *, flow: bool = False) -> str:
    text: str = yaml.safe_dump(
        fields, default_flow_style=flow, sort_keys=False, allow_unicode=True, width=1000
    )
    return text.strip()[1:-1] if flow else text


class Editor:
    """An edit behind an alias or a `<<` is made at its anchor, where the text is."""

    def __init__(self, text: str) -> None:
        self._load(text if text.endswith("\n") else text + "\n")

    def _load(self, text: str) -> None:
        self.text = text
        self._root = yaml.compose(text, yaml.SafeLoader)
        self._tokens = [token for token in yaml.scan(text) if token.end_mark.index > token.start_mark.index]

    def add(self, at: FieldPath, fields: dict[str, Any], after: str | None = None) -> None:
        """Into the mapping at this place: after a given field, or at its end."""
        mapping = self._node(at)
        entries = self._entries(mapping)
        if not entries:
            closing = mapping.end_mark.index - 1
            return self._splice(closing, closing, render(fields, flow=True))
        last = next((entry for entry in entries if entry.key == after), entries[-1])
        if last.in_flow:
            return self._splice(last.end, last.end, ", " + render(fields, flow=True))
        end = self._line_end(last.end)
        self._splice(end, end, textwrap.indent(render(fields), " " * last.column))

    def fill(self, at: FieldPath, value: str) -> None:
        """Give a field that was left empty a value, written as YAML."""
        entry = self._entry(at)
        self._splice(entry.key_end, entry.end, f": {value}")

    def rename(self, at: FieldPath, key: str) -> None:
        entry = self._entry(at)
        self._splice(entry.start, entry.key_end, key)

    def substitute(self, at: FieldPath, pattern: str, replacement: str) -> bool:
        """Within one text value, which keeps its quotes and layout. Returns whether anything changed."""
        end = self._node(at).end_mark.index
        start = next(token.start_mark.index for token in self._tokens if token.end_mark.index == end)
        new, count = re.subn(pattern, replacement, self.text[start:end])
        if count:
            self._splice(start, end, new)
        return bool(count)

    def retire(self, at: FieldPath) -> None:
        """Turn a field into a comment; between braces, remove it."""
        entry = self._entry(at)
        if entry.in_flow:
            rest = self.text[entry.end :]
            comma = re.match(r"\s*, *", rest)
            return self._splice(entry.start, entry.end + (comma.end() if comma else 0), "")
        start, end = entry.start - entry.column, self._line_end(entry.end)
        self._splice(start, end, re.sub(rf"(?m)^( {{{entry.column}}})(?=.)", r"\1# ", self.text[start:end]))

    def nest(self, key: str, header: Sequence[str], new_key: str, depth: int) -> None:
        """Indent a top-level field by `depth` spaces under these lines, and rename it."""
        entry = self._entry((key,))
        start, end = entry.start - entry.column, self._line_end(entry.end)
        block = self.text[start : entry.start] + new_key + self.text[entry.key_end : end]
        above = textwrap.indent("".join(f"{line}\n" for line in header), " " * entry.column)
        self._splice(start, end, above + textwrap.indent(block, " " * depth))

    def move_after(self, key: str, other: str) -> None:
        """A top-level field, with the comments above it, to just after an earlier one."""
        entries = self._entries(self._root)
        index = next(index for index, entry in enumerate(entries) if entry.key == key)
        start, end = self._line_end(entries[index - 1].end), self._line_end(entries[index].end)
        place = self._line_end(self._entry((other,)).end)
        self._splice(place, end, self.text[start:end] + self.text[place:start])

    def _splice(self, start: int, end: int, new: str) -> None:
        self._load(self.text[:start] + new + self.text[end:])

    def _line_end(self, offset: int) -> int:
        return self.text.index("\n", offset - 1) + 1

    def _node(self, at: FieldPath) -> Any:
        if not at:
            return self._root
        return self._node(at[:-1]).value[at[-1]] if isinstance(at[-1], int) else self._entry(at).value

    def _entry(self, at: FieldPath) -> _Entry:
        mappings = [self._node(at[:-1])]
        for mapping in mappings:
            entries = {entry.key: entry for entry in self._entries(mapping)}
            if at[-1] in entries:
                return entries[str(at[-1])]
            if "<<" in entries:
                base = entries["<<"].value
                mappings += base.value if isinstance(base, yaml.SequenceNode) else [base]
        raise KeyError(at)

    def _entries(self, mapping: Any) -> list[_Entry]:
        limits = [key.start_mark.index for key, _ in mapping.value[1:]]
        limits.append(mapping.end_mark.index - bool(mapping.flow_style))
        entries = []
        for (key, value), limit in zip(mapping.value, limits, strict=False):
            # By tokens, as the node of an alias has its anchor's position.
            last = next(
                token
                for token in reversed(self._tokens)
                if token.start_mark.index < limit
                and not isinstance(token, yaml.FlowEntryToken | yaml.KeyToken)
            )
            marks = key.start_mark.index, key.end_mark.index, last.end_mark.index, key.start_mark.column
            entries.append(_Entry(key.value, *marks, bool(mapping.flow_style), value))
        return entries
