"""Two ranks that run the real exchange over a connection that can break."""

from collections import deque

from tensorkeep.errors import CheckpointError
from tensorkeep.team.relay import Relay


class Wire:
    def __init__(self, disk):
        self.disk, self.inboxes, self.broken = disk, (deque(), deque()), False


class SimulatedChannel(Relay):
    def __init__(self, wire, rank):
        super().__init__(rank, 2)
        self.wire = wire

    def _send(self, data, rank):
        if self.wire.broken:
            raise CheckpointError("the other rank is gone")
        self.wire.inboxes[rank].append(data)

    def _receive(self, rank):
        wire, inbox = self.wire, self.wire.inboxes[self.rank]
        while not inbox:
            wire.broken |= wire.disk.chance.random() < 0.01  # a timeout, while the other is only slow
            if wire.broken:
                raise CheckpointError("the other rank is gone")
            wire.disk.give_way()
        return inbox.popleft()
