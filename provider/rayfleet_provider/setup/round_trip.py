"""Changes a user's YAML with ruamel.yaml, so that it keeps its looks and its meaning to Ray.

Ray reads with PyYAML, by the rules of YAML 1.1, so PyYAML is the judge here of what a text means.
"""

import io
import itertools
import re
import statistics
import textwrap
from typing import Any

import yaml
from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.emitter import RoundTripEmitter
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import RoundTripRepresenter
from ruamel.yaml.resolver import VersionedResolver
from ruamel.yaml.scalarstring import FoldedScalarString, ScalarString

from rayfleet.specs.fields import FieldPath
from rayfleet_provider.setup import comments

_NEVER_WRAP = 2**31
_USUAL_INDENT = 2
_DEEPEST_INDENT = 9  # a block's hint is one digit
# With a digit after the `|` or `>`, those spaces may be a part of the value.
_SPACES_THAT_OPEN_A_BLOCK = re.compile(r"\A([|>][+-]?(?: .*)?\n) +\n")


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


class _TrueIndentHints(RoundTripEmitter):
    """Writes `|4` where the indentation is four. ruamel.yaml writes `|2` always, which changes the value."""

    def determine_block_hints(self, text: Any) -> Any:
        hints, indent, indicator = super().determine_block_hints(text)
        if self.mapping_context:  # the items of a list do lie two to the right of their dash
            hints = hints.replace("2", str(self.best_map_indent))
        return hints, indent, indicator


def render(fields: dict[str, Any]) -> str:
    """Write plain data as YAML, quoted as Ray's reader needs it."""
    text: str = yaml.safe_dump(fields, sort_keys=False, allow_unicode=True, width=1000)
    return text


class RoundTrip:
    """A YAML mapping that is loaded once, changed as a tree, and written once."""

    def __init__(self, text: str) -> None:
        mapping_indent, dash_offset = _indentation(text)
        self._indent = " " * mapping_indent
        self._yaml = YAML()
        self._yaml.Resolver = _WordsAsWritten
        self._yaml.Representer = _AllAnchors
        self._yaml.Emitter = _TrueIndentHints
        self._yaml.preserve_quotes = True
        self._yaml.brace_single_entry_mapping_in_flow_sequence = True
        self._yaml.width = _NEVER_WRAP
        self._yaml.indent(mapping=mapping_indent, sequence=dash_offset + 2, offset=dash_offset)
        self._settled = self._settle(text)
        self._root = self._load(self._settled)
        self._headings = comments.detach_headings(self._root)
        self._headings[comments.END] = comments.detach_lines_below(self._root, list(self._root)[-1], column=0)

    def add(self, at: FieldPath, fields: dict[str, Any], after: str | None = None) -> None:
        """Add fields to the mapping at this place: after a given field, or at its end.

        A field that is there already gets the new value, and keeps its place.
        """
        mapping = _find(self._root, at)
        if at and after:
            comments.attach(mapping, comments.detach_headings(mapping))
        keys = list(mapping)
        later = keys[keys.index(after) + 1 :] if after in keys else []
        mapping.update(self._load(render(fields)))
        for key in later:
            mapping.move_to_end(key)

    def rename(self, at: FieldPath, new_key: str) -> None:
        for mapping in _mappings_that_give(_find(self._root, at[:-1]), at[-1]):
            _rename(mapping, at[-1], new_key)

    def substitute(self, at: FieldPath, pattern: str, replacement: str) -> None:
        """Replace a pattern within one text value, which keeps its quotes and line breaks."""
        parent = _giver(_find(self._root, at[:-1]), at[-1])
        parent[at[-1]] = _substituted(parent[at[-1]], pattern, replacement)

    def retire(self, at: FieldPath) -> None:
        """Turn a field into a comment. That of a nested field goes above its top-level field."""
        key = at[-1]
        for mapping in _mappings_that_give(_find(self._root, at[:-1]), key):
            if mapping is self._root:
                following = _key_after(mapping, key)
                comment = self._headings.pop(key, "") + self._take_as_comment(mapping, key)
                self._headings[following] = comment + self._headings[following]
            else:
                self._headings[at[0]] += self._take_as_comment(mapping, key)

    def nest(self, key: str, at: FieldPath) -> None:
        """Move a top-level field, with its comments, to a new field of a mapping that exists."""
        heading = self._headings.pop(key, "")
        remarks = heading.lstrip()
        # The space above it stays behind: after a `|` block, any other could become part of that block.
        space = heading.removesuffix(remarks).rstrip(" ")
        following = _key_after(self._root, key)
        self._headings[following] = space + self._headings[following].lstrip()
        parent = _find(self._root, at[:-1])
        parent[at[-1]] = _find(self._root, (key,))
        comments.move(self._root, key, parent, at[-1])
        comments.attach(parent, {at[-1]: textwrap.indent(remarks, self._indent * len(at[:-1]))})
        for mapping in _mappings_that_give(self._root, key):
            mapping.pop(key, None)

    def finish(self) -> str:
        """Write the changed text. Call it once, as ruamel.yaml writes each comment only once."""
        comments.attach(self._root, self._headings)
        edited = self._dump(self._root) + self._headings[comments.END]
        return comments.with_missing_at_end(self._settled, edited)

    def _take_as_comment(self, mapping: CommentedMap, key: Any) -> str:
        entry = CommentedMap({key: mapping.pop(key)})
        comments.move(mapping, key, entry, key)
        return re.sub(r"(?m)^(?=.)", "# ", self._dump(entry))

    def _load(self, text: str) -> Any:
        try:
            return self._yaml.load(text)
        except (YAMLError, NotImplementedError) as error:  # the latter for comments that it cannot place
            raise yaml.YAMLError(str(error)) from None

    def _dump(self, tree: Any) -> str:
        stream = io.StringIO()
        self._yaml.dump(tree, stream)
        return stream.getvalue().removesuffix("\n") + "\n"

    def _settle(self, text: str) -> str:
        """Rewrite the text in a form that a further round trip keeps whole.

        ruamel.yaml drops comments in a few places, such as between brackets. Those move above their field.
        """
        settled = comments.with_dropped_restored(text, self._dump(self._load(_made_readable(text))))
        if _meaning(settled) != _meaning(text):
            raise yaml.YAMLError("it would change its meaning; indent all its levels alike")
        return settled


def _meaning(text: str) -> str:
    return repr(yaml.safe_load(text))  # as text, since `.nan` equals nothing


def _made_readable(text: str) -> str:
    """Rewrite the two things that PyYAML reads and ruamel.yaml can fail on.

    One is a comment between a `:` or `-` and its value. The other is a `|` or `>` block whose first line
    has nothing but spaces.
    """
    for sign, value in reversed(list(itertools.pairwise(comments.tokens(text)))):
        sign_end = sign.end_mark.index
        value_start = value.start_mark.index
        if not isinstance(value, yaml.ScalarToken):
            continue
        before = text[:value_start]
        rest = text[value_start:]
        if isinstance(sign, yaml.ValueToken | yaml.BlockEntryToken):
            before = text[:sign_end] + " "
        text = before + _SPACES_THAT_OPEN_A_BLOCK.sub(r"\1\n", rest, count=1)
    return text


def _indentation(text: str) -> tuple[int, int]:
    """Measure how far a text usually indents the fields of a mapping, and the dashes of a list."""
    fields = []
    dashes = []
    for above, entry in itertools.pairwise(comments.entries(text)):
        step = entry.start_mark.column - above.start_mark.column
        if not isinstance(above, yaml.KeyToken) or step < 0:
            continue
        if isinstance(entry, yaml.BlockEntryToken):
            dashes.append(step)
        elif step:
            fields.append(step)
    mapping_indent = min(statistics.mode(fields or [_USUAL_INDENT]), _DEEPEST_INDENT)
    return mapping_indent, statistics.mode(dashes or [0])


def _find(root: CommentedMap, at: FieldPath) -> Any:
    found: Any = root
    for key in at:
        found = _giver(found, key)[key]
    return found


def _giver(parent: Any, key: Any) -> Any:
    """Find the list or mapping in which the value that counts is written."""
    return _mappings_that_give(parent, key)[0] if isinstance(parent, CommentedMap) else parent


def _key_after(mapping: CommentedMap, key: Any) -> Any:
    return dict(itertools.pairwise(mapping)).get(key, comments.END)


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
            comments.move(mapping, key, mapping, new_key)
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
