"""Feeds the meters from what agents report, and tells the planner and the profiles what they find."""

from collections import Counter, defaultdict

from rayfleet_actors.head.scheduler.books import Books, Contact
from rayfleet_actors.head.scheduler.meters import Look, Meter, Tenant, look_at_card, over_all_cards
from rayfleet_actors.head.scheduler.unmeasured import is_unmeasured
from rayfleet_actors.head.store.profiles import Profiles
from rayfleet_actors.head.store.records import Action, Attempt
from rayfleet_actors.protocol.messages import AttemptKey, NodeStatus

LOOK_INTERVAL = 2.0  # seconds


def is_computing(action: Action) -> bool:
    """Say whether it may be using its cards. One that only saves its last outputs has no usage."""
    return action.state == "running" and (action.lease or bool(action.attempt and action.attempt.usage))


class Compute:
    def __init__(self, books: Books) -> None:
        self._books = books
        self._profiles = Profiles(books.store)

    def teach_planner(self) -> None:
        """Tell a new planner what the store has of every profile."""
        for profile, figure in self._profiles.all().items():
            self._books.planner.learn_utilization(profile, figure.wanted)

    def hear(self, node: str, status: NodeStatus | None) -> None:
        """Follow a report that has been taken in. Only one with the node's `status` has a new reading."""
        contact = self._books.contact(node)
        for key in [key for key in contact.meters if not contact.expects(key)]:
            self._teach_profile(key, contact.meters.pop(key), has_ended=True)
        now = self._books.clock.steady()
        if status and now >= contact.next_look_at:
            # Reports come about once a second, and waiting a full interval from each would lose a third.
            contact.next_look_at = max(contact.next_look_at, now - LOOK_INTERVAL / 2) + LOOK_INTERVAL
            for id, looks in self._look(contact, status).items():
                self._note(contact, contact.actions[id].key, over_all_cards(looks))

    def _look(self, contact: Contact, status: NodeStatus) -> dict[str, list[Look]]:
        """Look at each running action, on each of its cards."""
        tenants: defaultdict[str, list[Tenant]] = defaultdict(list)
        leased_mib: Counter[str] = Counter()  # an older agent takes a lease's user for a stranger
        for action, attempt in contact.attempts():
            if not is_computing(action):
                continue
            for slice in attempt.slices:
                tenants[slice["uuid"]].append(self._tenant(contact, action, attempt))
                leased_mib[slice["uuid"]] += slice["memory_mib"] if is_unmeasured(action, status) else 0
        looks = defaultdict(list)
        for card in status.cards:
            foreign = (card.foreign_mib or 0) > leased_mib[card.uuid]
            for id, look in look_at_card(card.utilization, tenants[card.uuid], foreign).items():
                looks[id].append(look)
        return looks

    def _tenant(self, contact: Contact, action: Action, attempt: Attempt) -> Tenant:
        key = action.key
        if key not in contact.meters:
            request = self._books.planner.booked(action.id)
            contact.meters[key] = Meter(request.profile if request else None)
        is_own = attempt.usage.get("gpu_utilization_of") == "action"
        own = attempt.usage.get("gpu_utilization") if is_own else None
        return Tenant(action.id, own, contact.meters[key].measured_want)

    def _note(self, contact: Contact, key: AttemptKey, look: Look) -> None:
        meter = contact.meters[key]
        if not meter.add(look):
            return
        usual = self._profiles.usual(meter.profile) if meter.profile else None
        meter.close_window(usual, self._books.now())
        self._books.planner.set_utilization(key.action, meter.figure.wanted if meter.figure else None)
        self._teach_profile(key, meter, has_ended=False)

    def _teach_profile(self, key: AttemptKey, meter: Meter, has_ended: bool) -> None:
        lesson = meter.lesson(has_ended)
        if not (lesson and meter.profile):
            return
        self._profiles.record(meter.profile, key.action, lesson)
        meter.recorded = lesson
        if usual := self._profiles.usual(meter.profile):
            self._books.planner.learn_utilization(meter.profile, usual.wanted)
