"""Reads and writes a user's YAML with ruamel.yaml, so that it keeps its looks and its meaning to Ray.

Ray reads with PyYAML, by the rules of YAML 1.1, so PyYAML is the judge here of what a text means.
"""

import difflib
import io
import itertools
import re
import statistics
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.resolver import VersionedResolver

_NEVER_WRAP = 2**31
_USUAL_INDENT = 2
_COMMENT = re.compile(r"#.*")


class _WordsAsWritten(VersionedResolver):
    """Takes every bare word for text, so that `no`, `007`, `22:22` and `<<` are written as they were read."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is ScalarNode and value:
            return self.DEFAULT_SCALAR_TAG
        return super().resolve(kind, value, implicit)


class _AllAnchors(RoundTripRepresenter):
    """Writes an anchor even if no alias uses it."""

    def represent_data(self, data: Any) -> Any:
        node = super().represent_data(data)
        if node.anchor and node.anchor.value:
            node.anchor.always_dump = True
        return node


class RoundTrip:
    """Loads YAML, and dumps it with the indentation that is commonest in `model`."""

    def __init__(self, model: str) -> None:
        mapping_indent, dash_offset = _indentation(model)
        self._yaml = YAML()
        self._yaml.Resolver = _WordsAsWritten
        self._yaml.Representer = _AllAnchors
        self._yaml.preserve_quotes = True
        self._yaml.brace_single_entry_mapping_in_flow_sequence = True
        self._yaml.width = _NEVER_WRAP
        self._yaml.indent(mapping=mapping_indent, sequence=dash_offset + 2, offset=dash_offset)

    def load(self, text: str) -> Any:
        try:
            return self._yaml.load(text)
        except (YAMLError, NotImplementedError) as error:  # the latter for comments that it cannot place
            raise yaml.YAMLError(str(error)) from None

    def dump(self, tree: Any) -> str:
        stream = io.StringIO()
        self._yaml.dump(tree, stream)
        return stream.getvalue().removesuffix("\n") + "\n"

    def settle(self, text: str) -> str:
        """Rewrite the text in a form that further round trips keep whole.

        ruamel.yaml drops comments in a few places, such as between brackets. Those move above their field.
        """
        settled = _with_comments_of(text, self.dump(self.load(_with_values_pulled_up(text))))
        if _meaning(settled) != _meaning(text):
            raise yaml.YAMLError("it would change its meaning; indent all its levels alike")
        return settled


def _meaning(text: str) -> str:
    return repr(yaml.safe_load(text))  # as text, since `.nan` equals nothing


def _with_values_pulled_up(text: str) -> str:
    """Put each value on the line of its `:` or `-`, since ruamel.yaml can fail on a comment between them."""
    for sign, value in reversed(list(itertools.pairwise(yaml.scan(text)))):
        if isinstance(sign, yaml.ValueToken | yaml.BlockEntryToken) and isinstance(value, yaml.ScalarToken):
            text = f"{text[: sign.end_mark.index]} {text[value.start_mark.index :]}"
    return text


def _entries(text: str) -> Iterator[Any]:
    """Yield the token that begins each field or list item that is not between brackets."""
    depth = 0
    for token in yaml.scan(text):
        depth += isinstance(token, yaml.FlowMappingStartToken | yaml.FlowSequenceStartToken)
        depth -= isinstance(token, yaml.FlowMappingEndToken | yaml.FlowSequenceEndToken)
        if depth == 0 and isinstance(token, yaml.KeyToken | yaml.BlockEntryToken):
            yield token


def _indentation(text: str) -> tuple[int, int]:
    """Measure how far a text usually indents the fields of a mapping, and the dashes of a list."""
    fields, dashes = [], []
    for above, entry in itertools.pairwise(_entries(text)):
        step = entry.start_mark.column - above.start_mark.column
        if not isinstance(above, yaml.KeyToken) or step < 0:
            continue
        if isinstance(entry, yaml.BlockEntryToken):
            dashes.append(step)
        elif step:
            fields.append(step)
    return statistics.mode(fields or [_USUAL_INDENT]), statistics.mode(dashes or [0])


class Comment(NamedTuple):
    line: int
    text: str


def comments_in(text: str) -> Iterator[Comment]:
    """Yield the comments, which lie between the tokens, or on the first line of a `|` or `>` block."""
    for before, token in itertools.pairwise(yaml.scan(text)):
        end = token.start_mark.index
        if isinstance(token, yaml.ScalarToken) and token.style in ("|", ">"):
            end = text.index("\n", end)
        for offset, line in enumerate(text[before.end_mark.index : end].split("\n")):
            if comment := _COMMENT.search(line):
                yield Comment(before.end_mark.line + offset, comment[0].rstrip())


def _dropped_comments(original: str, rewritten: str) -> Iterator[Comment]:
    comments = list(comments_in(original))
    kept = [comment.text for comment in comments_in(rewritten)]
    matcher = difflib.SequenceMatcher(None, [comment.text for comment in comments], kept, autojunk=False)
    for change, start, end, _, _ in matcher.get_opcodes():
        if change != "equal":
            yield from comments[start:end]


def _with_comments_of(original: str, rewritten: str) -> str:
    """Put each comment that the rewriting dropped above the entry that it stood in."""
    new_line_of = {
        old.start_mark.line: new.start_mark.line
        for old, new in zip(_entries(original), _entries(rewritten), strict=False)
    }
    lines = rewritten.split("\n")
    for comment in reversed(list(_dropped_comments(original, rewritten))):
        place = max((new for old, new in new_line_of.items() if old <= comment.line), default=0)
        indent = len(lines[place]) - len(lines[place].lstrip(" "))
        lines.insert(place, " " * indent + comment.text)
    return "\n".join(lines)
