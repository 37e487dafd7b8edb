"""The edits that converting a cluster file needs, made on ruamel.yaml's tree of it."""

import contextlib
import itertools
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import yaml
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark
from ruamel.yaml.scalarstring import FoldedScalarString, LiteralScalarString, ScalarString
from ruamel.yaml.tokens import CommentToken

from rayfleet.specs.fields import FieldPath
from rayfleet_provider.setup.round_trip import RoundTrip, comments_in

# ruamel.yaml keeps an entry's comments in `parent.ca.items[key]`, at these positions.
_AFTER_ITEM = 0
_ABOVE_FIELD = 1
_AFTER_FIELD = 2
_END = object()  # stands for the field after the last

# The comments and empty lines above each field of a mapping, by its key.
_Headings = defaultdict[Any, str]


def render(fields: dict[str, Any]) -> str:
    """Write plain data as YAML, quoted as Ray's reader needs it."""
    text: str = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=1000)
    return text


class Editor:
    """Edits a YAML mapping, keeping its comments, order and quotes. With no edit, `text` stays as given."""

    def __init__(self, text: str) -> None:
        self.text = text if text.endswith("\n") else text + "\n"
        self._yaml = RoundTrip(self.text)
        self._settled = False

    def add(self, at: FieldPath, fields: dict[str, Any], after: str | None = None) -> None:
        """Add fields to the mapping at this place: after a given field, or at its end."""
        with self._editing() as (root, _):
            mapping = _find(root, at)
            if at:
                _attach(mapping, _detach_headings(mapping))
            keys = list(mapping)
            later = keys[keys.index(after) + 1 :] if after in keys else []
            mapping.update(self._yaml.load(render(fields)))
            for key in later:
                mapping.move_to_end(key)

    def fill(self, key: str, value: Any) -> None:
        """Give a value to a top-level field that was left empty."""
        with self._editing() as (root, _):
            root.update(self._yaml.load(render({key: value})))

    def rename(self, at: FieldPath, new_key: str) -> None:
        with self._editing() as (root, _):
            for mapping in _mappings_that_give(_find(root, at[:-1]), at[-1]):
                _rename(mapping, at[-1], new_key)

    def substitute(self, at: FieldPath, pattern: str, replacement: str) -> None:
        """Replace a pattern within one text value, which keeps its quotes and line breaks."""
        with self._editing() as (root, _):
            parent = _giver(_find(root, at[:-1]), at[-1])
            parent[at[-1]] = _substituted(parent[at[-1]], pattern, replacement)

    def retire(self, at: FieldPath) -> None:
        """Turn a field into a comment. That of a nested field goes above its top-level field."""
        with self._editing() as (root, headings):
            for mapping in _mappings_that_give(_find(root, at[:-1]), at[-1]):
                if mapping is root:
                    following = _key_after(root, at[-1])
                    comment = headings.pop(at[-1], "") + self._take_as_comment(root, at[-1])
                    headings[following] = comment + headings[following]
                else:
                    headings[at[0]] += self._take_as_comment(mapping, at[-1])

    def nest(self, key: str, at: FieldPath) -> None:
        """Move a top-level field, with its comments, to a new field of a mapping that exists."""
        with self._editing() as (root, headings):
            heading = headings.pop(key, "")
            comments = heading.lstrip()
            # The space above it stays behind: after a `|` block, any other could become part of that block.
            following = _key_after(root, key)
            headings[following] = heading.removesuffix(comments).rstrip(" ") + headings[following].lstrip()
            parent = _find(root, at[:-1])
            parent[at[-1]] = _find(root, (key,))
            parent.ca.items[at[-1]] = root.ca.items.pop(key, [None] * 4)
            _attach(parent, {at[-1]: textwrap.indent(comments, " " * parent.lc.col)})
            for mapping in _mappings_that_give(root, key):
                mapping.pop(key, None)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[tuple[CommentedMap, _Headings]]:
        if not self._settled:
            self.text = self._yaml.settle(self.text)
            self._settled = True
        root = self._yaml.load(self.text)
        headings = _detach_headings(root)
        headings[_END] = _detach_lines_below(root, list(root)[-1], column=0)
        yield root, headings
        _attach(root, headings)
        edited = self._yaml.dump(root) + headings[_END]
        # A comment that has no place left in the tree goes to the end, so that none is ever lost.
        homeless = [f"{comment.text}\n" for comment in comments_in(self.text) if comment.text not in edited]
        self.text = edited + "".join(homeless)

    def _take_as_comment(self, mapping: CommentedMap, key: Any) -> str:
        entry = CommentedMap({key: mapping.pop(key)})
        entry.ca.items[key] = mapping.ca.items.pop(key, [None] * 4)
        return re.sub(r"(?m)^(?=.)", "# ", self._yaml.dump(entry))


def _find(root: CommentedMap, at: FieldPath) -> Any:
    found: Any = root
    for key in at:
        found = _giver(found, key)[key]
    return found


def _giver(parent: Any, key: Any) -> Any:
    """Find the list or mapping in which the value that counts is written."""
    return _mappings_that_give(parent, key)[0] if isinstance(parent, CommentedMap) else parent


def _key_after(mapping: CommentedMap, key: Any) -> Any:
    return dict(itertools.pairwise(mapping)).get(key, _END)


def _mappings_that_give(mapping: CommentedMap, key: Any) -> list[CommentedMap]:
    """List the mappings in which the key is written: this one, and those that it merges."""
    found = [mapping] if key in mapping else []
    bases = mapping.get("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        found += _mappings_that_give(base, key)
    return found


def _rename(mapping: CommentedMap, key: Any, new_key: str) -> None:
    for each in list(mapping):
        if each == key:
            mapping[new_key] = mapping.pop(key)
            mapping.ca.items[new_key] = mapping.ca.items.pop(key, [None] * 4)
        else:
            mapping.move_to_end(each)


def _substituted(old: Any, pattern: str, replacement: str) -> Any:
    if not isinstance(old, FoldedScalarString):
        text = re.sub(pattern, replacement, str(old))
        return type(old)(text) if isinstance(old, ScalarString) else text
    bounds = itertools.pairwise([0, *getattr(old, "fold_pos", []), len(old)])
    lines = [re.sub(pattern, replacement, old[start:end]) for start, end in bounds]
    folded = FoldedScalarString("".join(lines))
    folded.fold_pos = list(itertools.accumulate(map(len, lines[:-1])))
    return folded


def _detach_headings(mapping: CommentedMap) -> _Headings:
    """Take out the comments above each field but the first.

    ruamel.yaml mostly hangs them on the value before, so a new field would come between them and theirs.
    """
    headings: _Headings = defaultdict(str)
    for before, key in itertools.pairwise(mapping):
        headings[key] = _detach_lines_below(mapping, before, mapping.lc.key(key)[1])
        comments = mapping.ca.items.get(key, [None] * 4)
        for token in comments[_ABOVE_FIELD] or ():
            indent = " " * token.column if token.value.startswith("#") else ""
            headings[key] += indent + token.value
        comments[_ABOVE_FIELD] = None
    return headings


def _detach_lines_below(parent: Any, key: Any, column: int) -> str:
    """Take out the lines that follow an entry, but for the comments that are indented as a part of it."""
    value = parent[key]
    is_block = isinstance(value, CommentedMap | CommentedSeq) and not value.fa.flow_style()
    if is_block and not _is_alias(parent, key):
        keys = list(value) if isinstance(value, CommentedMap) else range(len(value))
        return _detach_lines_below(value, keys[-1], column) if keys else ""
    position = _AFTER_FIELD if isinstance(parent, CommentedMap) else _AFTER_ITEM
    comments = parent.ca.items.get(key, [None] * 4)
    token = comments[position]
    if token is None:
        return ""
    # The token begins with the rest of the value's own line, unless the value is a `|` or `>` block.
    own_line = "" if isinstance(value, FoldedScalarString | LiteralScalarString) else r".*\n"
    indented = rf"(?:\n* {{{column + 1},}}#.*\n)*"
    staying = re.match(own_line + indented, token.value)
    if staying is None:
        return ""
    lines_below: str = token.value[staying.end() :]
    token.value = staying[0]
    if not token.value.strip():
        comments[position] = None
    return lines_below


def _is_alias(parent: Any, key: Any) -> bool:
    """Tell whether a block is written earlier in the file, and only named here."""
    line = parent.lc.key(key)[0] if isinstance(parent, CommentedMap) else parent.lc.line
    return bool(parent[key].lc.line < line)


def _attach(mapping: CommentedMap, headings: dict[Any, str]) -> None:
    for key, heading in headings.items():
        if heading and key is not _END:
            comments = mapping.ca.items.setdefault(key, [None] * 4)
            comments[_ABOVE_FIELD] = [CommentToken(heading, CommentMark(0))]
