"""Keeps a YAML file's comments in their places, where ruamel.yaml would move or drop them."""

import difflib
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.error import CommentMark
from ruamel.yaml.scalarstring import FoldedScalarString, LiteralScalarString
from ruamel.yaml.tokens import CommentToken

# ruamel.yaml keeps an entry's comments in `parent.ca.items[key]`, at these positions.
_AFTER_ITEM = 0
_ABOVE_FIELD = 1
_AFTER_FIELD = 2
_COMMENT = re.compile(r"#.*")

END = object()  # stands for the field after the last
# The comments and empty lines above each field of a mapping, by its key.
Headings = defaultdict[Any, str]


def detach_headings(mapping: CommentedMap) -> Headings:
    """Take out the comments above each field but the first.

    ruamel.yaml mostly hangs them on the value before, so a new field would come between them and theirs.
    """
    headings: Headings = defaultdict(str)
    for before, key in itertools.pairwise(mapping):
        headings[key] = detach_lines_below(mapping, before, mapping.lc.key(key)[1])
        comments = mapping.ca.items.get(key, [None] * 4)
        for token in comments[_ABOVE_FIELD] or ():
            indent = " " * token.column if token.value.startswith("#") else ""
            headings[key] += indent + token.value
        comments[_ABOVE_FIELD] = None
    return headings


def detach_lines_below(parent: Any, key: Any, column: int) -> str:
    """Take out the lines that follow an entry, but for the comments that are indented as a part of it."""
    value = parent[key]
    is_block = isinstance(value, CommentedMap | CommentedSeq) and not value.fa.flow_style()
    if is_block and not _is_alias(parent, key):
        keys = list(value) if isinstance(value, CommentedMap) else range(len(value))
        return detach_lines_below(value, keys[-1], column) if keys else ""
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


def attach(mapping: CommentedMap, headings: dict[Any, str]) -> None:
    """Put each heading above its field."""
    for key, heading in headings.items():
        if heading and key is not END:
            comments = mapping.ca.items.setdefault(key, [None] * 4)
            comments[_ABOVE_FIELD] = [CommentToken(heading, CommentMark(0))]


def move(source: CommentedMap, key: Any, target: CommentedMap, new_key: Any) -> None:
    """Give one field's comments to another."""
    target.ca.items[new_key] = source.ca.items.pop(key, [None] * 4)


def tokens(text: str) -> Iterator[Any]:
    """Give PyYAML's tokens. Its types allow one without a place, which its scanner never makes."""
    return yaml.scan(text)


def entries(text: str) -> Iterator[Any]:
    """Yield the token that begins each field or list item that is not between brackets."""
    depth = 0
    for token in tokens(text):
        depth += isinstance(token, yaml.FlowMappingStartToken | yaml.FlowSequenceStartToken)
        depth -= isinstance(token, yaml.FlowMappingEndToken | yaml.FlowSequenceEndToken)
        if depth == 0 and isinstance(token, yaml.KeyToken | yaml.BlockEntryToken):
            yield token


class _Comment(NamedTuple):
    line: int
    text: str


def _comments_in(text: str) -> Iterator[_Comment]:
    """Yield the comments, which lie between the tokens, or on the first line of a `|` or `>` block."""
    for before, token in itertools.pairwise(tokens(text)):
        end = token.start_mark.index
        if isinstance(token, yaml.ScalarToken) and token.style in ("|", ">"):
            end = text.index("\n", end)
        for offset, line in enumerate(text[before.end_mark.index : end].split("\n")):
            if comment := _COMMENT.search(line):
                yield _Comment(before.end_mark.line + offset, comment[0].rstrip())


def _dropped_comments(original: str, rewritten: str) -> Iterator[_Comment]:
    comments = list(_comments_in(original))
    kept = [comment.text for comment in _comments_in(rewritten)]
    matcher = difflib.SequenceMatcher(None, [comment.text for comment in comments], kept, autojunk=False)
    for change, start, end, _, _ in matcher.get_opcodes():
        if change != "equal":
            yield from comments[start:end]


def with_dropped_restored(original: str, rewritten: str) -> str:
    """Put each comment that the rewriting dropped above the entry that it stood in."""
    new_line_of = {
        old.start_mark.line: new.start_mark.line
        for old, new in zip(entries(original), entries(rewritten), strict=False)
    }
    lines = rewritten.split("\n")
    for comment in reversed(list(_dropped_comments(original, rewritten))):
        place = max((new for old, new in new_line_of.items() if old <= comment.line), default=0)
        indent = len(lines[place]) - len(lines[place].lstrip(" "))
        lines.insert(place, " " * indent + comment.text)
    return "\n".join(lines)


def with_missing_at_end(original: str, edited: str) -> str:
    """Append each comment that had no place left in the tree, so that none is ever lost."""
    return edited + "".join(f"{each.text}\n" for each in _comments_in(original) if each.text not in edited)
