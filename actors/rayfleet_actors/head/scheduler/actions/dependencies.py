"""Follows what each pending action waits for.

A word in an action's `after` is an id, or a *token*, which stands for all the actions that had one name in
its batch. Thousands may wait for thousands, so such a set is followed once, and not once for each who waits.
"""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice

from rayfleet.protocol.views import State
from rayfleet_actors.head.scheduler.actions.owner import Actions
from rayfleet_actors.head.scheduler.books import Books
from rayfleet_actors.head.store.history import History
from rayfleet_actors.head.store.records import Action

_TOKEN_PREFIX = "all/"  # no id has a slash
_RUINED = ("failed", "stopped")


def token_for(first_id: str, submitted_at: float) -> str:
    """Name a set by its first member. The time tells it from an earlier one whose ids were free again."""
    return _TOKEN_PREFIX + hashlib.sha256(f"{first_id} {submitted_at}".encode()).hexdigest()[:24]


def _is_token(word: str) -> bool:
    return word.startswith(_TOKEN_PREFIX)


@dataclass(slots=True)
class _Set:
    """The actions for which a token stands. It is known for as long as a pending action names it."""

    members: list[str]
    unmet: dict[str, None]  # those that have yet to succeed


@dataclass
class DependencyNotes:
    after: dict[str, tuple[str, ...]] = field(default_factory=dict)  # by pending action, as is the next
    blockers: dict[str, dict[str, None]] = field(default_factory=dict)  # its words that hold it back
    held: dict[str, dict[str, None]] = field(default_factory=dict)  # by word: whom it holds back
    let_through: dict[str, dict[str, None]] = field(default_factory=dict)  # by word: the others who name it
    sets: dict[str, _Set] = field(default_factory=dict)  # by token
    tokens: dict[str, str] = field(default_factory=dict)  # by member


class Dependencies:
    def __init__(self, books: Books, actions: Actions, notes: DependencyNotes) -> None:
        self._books = books
        self._actions = actions
        self._notes = notes

    def follow(self, action: Action) -> Action | None:
        """Note what a pending action waits for, unless one of those has ended badly, which is returned."""
        if not action.after:
            return None
        notes = self._notes
        unknown = {word: self._states(word) for word in action.after if word not in notes.sets}
        if ruined := self._first_ruined(unknown.values()):
            return ruined
        notes.after[action.id] = action.after
        for word in action.after:
            if _is_token(word):
                is_blocked = bool((notes.sets.get(word) or self._learn(word, unknown[word])).unmet)
            else:
                is_blocked = bool(_unmet(unknown[word]))
            (notes.held if is_blocked else notes.let_through).setdefault(word, {})[action.id] = None
            if is_blocked:
                notes.blockers.setdefault(action.id, {})[word] = None
        return None

    def ruined_for(self, action: Action) -> Action | None:
        return self._first_ruined(map(self._states, action.after))

    def _states(self, word: str) -> dict[str, State]:
        """Give the state of each action that a word means. One that the history has dropped is left out."""
        stored = self._books.history.namesakes(word) if _is_token(word) else {}
        changed = self._books.changes.actions.intersection(stored) if _is_token(word) else [word]
        return stored | {found.id: found.state for found in map(self._actions.find, changed) if found}

    def _first_ruined(self, all_states: Iterable[dict[str, State]]) -> Action | None:
        ruined = (id for states in all_states for id, state in states.items() if state in _RUINED)
        return next(map(self._actions.find, ruined), None)

    def _learn(self, token: str, states: dict[str, State]) -> _Set:
        self._notes.sets[token] = _Set(list(states), _unmet(states))
        self._notes.tokens.update(dict.fromkeys(states, token))
        return self._notes.sets[token]

    def forget(self, id: str) -> None:
        notes = self._notes
        notes.blockers.pop(id, None)
        for word in notes.after.pop(id, ()):
            _discard(notes.held, word, id)
            _discard(notes.let_through, word, id)
            if word in notes.sets and word not in notes.held and word not in notes.let_through:
                for member in notes.sets.pop(word).members:
                    if notes.tokens.get(member) == word:  # else its id has been used again
                        del notes.tokens[member]

    def is_blocked(self, id: str) -> bool:
        return id in self._notes.blockers

    def awaited(self, id: str, most: int) -> tuple[list[str], int]:
        """Name the first few of the actions that it waits for, and count them all."""
        sets = self._notes.sets
        each = [sets[word].unmet if word in sets else {word: None} for word in self._notes.blockers[id]]
        return list(islice(chain.from_iterable(each), most)), sum(map(len, each))

    def held_by(self, id: str) -> Iterator[str]:
        """Name those that wait for this action."""
        for word in self._words_for(id):
            yield from self._notes.held.get(word, ())

    def _words_for(self, id: str) -> list[str]:
        token = self._notes.tokens.get(id)
        return [id, token] if token else [id]

    def take_state(self, id: str, has_succeeded: bool) -> None:
        """Bring the set up to date of which this action is a member, if there is one."""
        token = self._notes.tokens.get(id)
        if token and has_succeeded:
            self._notes.sets[token].unmet.pop(id, None)
        elif token:
            self._notes.sets[token].unmet[id] = None

    def after_success(self, id: str) -> list[str]:
        """Lift what this action held back, and name those who now wait for less."""
        notes = self._notes
        self.take_state(id, has_succeeded=True)
        helped: list[str] = []
        for word in self._words_for(id):
            if word in notes.held and not (word in notes.sets and notes.sets[word].unmet):
                held = notes.held.pop(word)
                notes.let_through.setdefault(word, {}).update(held)
                helped += held
                for dependent in held:
                    _discard(notes.blockers, dependent, word)
        return list(dict.fromkeys(helped))

    def after_revival(self, id: str) -> list[str]:
        """Name those whom this action's success had let through, now that it is to run again."""
        self.take_state(id, has_succeeded=False)
        let_through = (self._notes.let_through.get(word, {}) for word in self._words_for(id))
        return list(dict.fromkeys(chain.from_iterable(let_through)))


class Revival:
    """Works out whom nothing would stop again, if more and more actions were restarted."""

    def __init__(self, history: History, actions: Actions) -> None:
        self._history = history
        self._actions = actions
        self._ruined: dict[str, set[str]] = {}  # by token, less those that are restarted
        self._words: set[str] = set()

    def __contains__(self, id: str) -> bool:
        return id in self._words

    def add(self, id: str) -> list[str]:
        """Count an action as restarted, and give the words of `after` that are thereby no obstacle."""
        words = [id]
        token = self._history.token_of(id)
        if token and token not in self._words:
            self._ruined_of(token).discard(id)
            if not self._ruined_of(token):
                words.append(token)
        self._words.update(words)
        return words

    def lets_go_on(self, action: Action) -> bool:
        return not any(self._is_ruined(word) for word in action.after if word not in self._words)

    def _is_ruined(self, word: str) -> bool:
        if _is_token(word):
            return bool(self._ruined_of(word))
        dependency = self._actions.find(word)
        return dependency is not None and dependency.state in _RUINED

    def _ruined_of(self, token: str) -> set[str]:
        if token not in self._ruined:
            states = self._history.namesakes(token)
            self._ruined[token] = {id for id, state in states.items() if state in _RUINED}
        return self._ruined[token]


def _unmet(states: dict[str, State]) -> dict[str, None]:
    return {id: None for id, state in states.items() if state != "succeeded"}


def _discard(index: dict[str, dict[str, None]], key: str, item: str) -> None:
    if key in index:
        index[key].pop(item, None)
        if not index[key]:
            del index[key]
