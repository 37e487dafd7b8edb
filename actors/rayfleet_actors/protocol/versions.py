"""Which protocol this release speaks, and what its agents can do.

The head is upgraded before its workers, so a scheduler meets agents of every earlier release. A new field
with a default needs nothing here. What an older agent would get wrong by ignoring it needs a new ability.
"""

from collections.abc import Iterable

PROTOCOL = 2  # 1 was the first release's: pickles, with no greeting

FIRST_RELEASE_ABILITIES = ("processes", "containers", "outputs", "streams", "checks")
AGENT_ABILITIES = FIRST_RELEASE_ABILITIES


def missing_abilities(abilities: Iterable[str]) -> list[str]:
    """What this release's scheduler may order, and an agent with these abilities cannot do."""
    return sorted(set(AGENT_ABILITIES).difference(abilities))
