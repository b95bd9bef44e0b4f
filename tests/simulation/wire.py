"""Two ranks that run the real exchange over a connection that can break."""

import pickle
from collections import deque

from tensorkeep.errors import CheckpointError
from tensorkeep.team.gloo import Channel


class Wire:
    def __init__(self, disk):
        self.disk, self.inboxes, self.broken = disk, (deque(), deque()), False


class SimulatedChannel(Channel):
    def __init__(self, wire, rank):
        self.wire, self.rank, self.size = wire, rank, 2

    def _send(self, message, rank):
        if self.wire.broken:
            raise CheckpointError("the other rank is gone")
        self.wire.inboxes[rank].append(pickle.dumps(message))

    def _receive(self, rank):
        wire, inbox = self.wire, self.wire.inboxes[self.rank]
        while not inbox:
            wire.broken |= wire.disk.chance.random() < 0.01  # a timeout, while the other is only slow
            if wire.broken:
                raise CheckpointError("the other rank is gone")
            wire.disk.give_way()
        return pickle.loads(inbox.popleft())
