"""The `node_config` of clouds that have no catalogue, where the file says what a machine is."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from rayfleet.protocol.catalog import CardOffer
from rayfleet.specs.fields import Mib, Spec, Text


class Card(Spec):
    memory: Mib = Field(ge=1)
    model: Text | None = None


def _cards(value: Any) -> list[Any]:
    """Expand the short form: `16GiB` stands for `[{memory: 16GiB}]`."""
    cards = value if isinstance(value, list) else [value]
    return [card if isinstance(card, dict) else {"memory": card} for card in cards]


Cards = Annotated[list[Card], BeforeValidator(_cards), Field(max_length=64)]


class MachineConfig(Spec):
    cpus: int | None = Field(None, ge=0, le=4096)
    memory: Mib | None = Field(None, ge=1)
    gpus: Cards | None = None
    simulated_gpus: Cards = []
    gpu_model: Text | None = None

    def cards(self) -> tuple[CardOffer, ...]:
        model = self.gpu_model or ("simulated" if self.simulated_gpus else "unknown")
        cards = self.simulated_gpus or self.gpus or ()
        return tuple(CardOffer(card.model or model, card.memory) for card in cards)
