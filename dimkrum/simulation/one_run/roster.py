"""Who takes part in each round, who of them attacks, and where their optimisers' state is kept."""

import numpy as np

from dimkrum.simulation.schema import RunSettings
from dimkrum.simulation.seeds import derive_seed


class Roster:
    """A slot is a trainer's room for one optimiser. Clients that keep no state borrow their row's.

    Attributes:
        spare_slots: Where the slots for attackers' clean runs start.
        server_slot: The one after those.
    """

    def __init__(self, config: RunSettings, needs_clean_update: bool) -> None:
        self._config, self._attackers = config, config.attacker_positions
        self.spare_slots = config.clients if config.keep_optimizer_state else config.round_size
        self.server_slot = self.spare_slots + min(len(self._attackers), self.spare_slots) * needs_clean_update

    def draw(self, number: int) -> tuple[list[int], list[int]]:
        """The ids of a round's clients, ascending, and the rows among them that attack."""
        config = self._config
        is_attack = config.attack_start <= number <= (config.attack_end or number)
        attackers = set(self._attackers) if is_attack else set()
        clients = list(range(config.clients))
        if config.clients_per_round:
            random = np.random.RandomState(derive_seed(config.seed, number, "sampling") % 2**32)
            order = random.permutation(config.clients).tolist()
            if config.attackers_take_part == "always":
                # They replace the last who were drawn, so a run without them has the same other clients.
                order.sort(key=lambda client: client not in attackers)
            clients = sorted(order[: config.clients_per_round])
        return clients, [row for row, client in enumerate(clients) if client in attackers]

    def slots(self, clients: list[int]) -> list[int]:
        return list(clients if self._config.keep_optimizer_state else range(len(clients)))

    def clean_slots(self, attackers: list[int]) -> list[int]:
        """For the clean runs of these attackers, given by id."""
        everyone = self._attackers if self._config.keep_optimizer_state else attackers
        return [self.spare_slots + everyone.index(attacker) for attacker in attackers]
