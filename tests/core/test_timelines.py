"""The questions about submitted calls, against a model that compares every pair."""

import random

import pytest

from aclasync._core.command import MOVE, READ, REPLACE, UPDATE, WRITES, Action, Point, Timeline
from aclasync._core.invalid import InvalidRanges
from aclasync._core.states import DONE, SUBMITTED
from aclasync._core.timelines import enter, last_uses, points_ahead

from ..helpers.allocations import Storage, conflict

SIZE = 8


class Model:
    """Lanes whose calls are sent and retired as the engine does, with a plain list of them all."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lanes = [Timeline("one"), Timeline("two"), Timeline("three", out_of_order=True)]
        self.storages = [Storage(SIZE), Storage(SIZE), Storage(SIZE, coarse=True)]
        self.inherited = {storage: [] for storage in self.storages}
        self.pending = []
        self.latest = 0

    def any_use(self):
        span = self.random.choice([(0, SIZE), sorted(self.random.choices(range(SIZE + 1), k=2))])
        mode = self.random.choice([READ, READ, UPDATE, REPLACE])
        return self.random.choice(self.storages), *span, mode

    def ahead(self, use, but=None):
        """Return the last conflicting call of each lane, and those on the memory's last tensor."""
        storage, lo, hi, _ = use
        found = last_of_each_lane(
            point for point in self.pending if any(conflict(use, u) for u in point.action.uses)
        )
        found |= {point for point in self.inherited[storage] if point in self.pending and lo < hi}
        return {point for point in found if point.place is not but}

    def last_uses(self, storage):
        return last_of_each_lane(
            point for point in self.pending if any(use[0] is storage for use in point.action.uses)
        )

    def send(self):
        lane = self.random.choice(self.lanes)
        uses = [self.any_use() for _ in range(self.random.randint(1, 2))]
        self.latest += 1
        for use in uses:
            storage = use[0]
            found = [] if storage.lane is lane else enter(use, lane)
            assert set(found) == self.ahead(use, None if lane.out_of_order else lane)
            storage.used = self.latest
            if use[3] & WRITES:
                storage.written = self.latest
        if self.random.random() < 0.9:  # Otherwise the driver has refused the call.
            point = Point()
            point.state = SUBMITTED
            point.action, point.place = Action("a call", uses), lane
            point.number = self.latest
            lane.calls.append(point)
            self.pending.append(point)

    def retire(self):
        calls = self.random.choice(self.lanes).calls
        for _ in range(self.random.randint(0, len(calls))):
            calls[0].state = DONE
            self.pending.remove(calls.pop(0))

    def hand_memory_on(self):
        """Replace a storage by a new one that gets its memory."""
        old = self.storages.pop(self.random.randrange(len(self.storages)))
        self.storages.append(new := Storage(SIZE, coarse=old.is_coarse))
        self.inherited[new] = self.last_uses(old)
        new.earlier = list(self.inherited[new])


def last_of_each_lane(points):
    return set({point.place: point for point in points}.values())


@pytest.mark.parametrize("seed", range(4))
def test_the_answers_are_those_of_comparing_every_pair(seed):
    model, shortcuts = Model(seed), 0
    for _ in range(1500):
        steps = [model.send, model.retire, model.hand_memory_on]
        model.random.choices(steps, [10, 5 + 5 * seed, 1])[0]()
        use, but = model.any_use(), model.random.choice([None, *model.lanes])
        assert set(points_ahead(use, but)) == model.ahead(use, but)
        for storage in model.storages:
            assert set(last_uses(storage)) == model.last_uses(storage)
            if storage.lane is not None:
                shortcuts += 1
                assert not storage.lane.out_of_order
                assert not model.ahead((storage, 0, SIZE, UPDATE), storage.lane)
    assert shortcuts > 100


@pytest.mark.parametrize("trouble", [None, "a command", "invalid bytes"])
def test_a_lane_has_an_allocation_to_itself_unless_calls_on_it_need_thought(trouble):
    storage, lane = Storage(SIZE), Timeline("a lane")
    if trouble == "a command":
        storage.commands[object()] = None
    elif trouble == "invalid bytes":
        storage.invalid = InvalidRanges([(0, 1, object())])
    assert enter((storage, 0, SIZE, UPDATE), lane) == []
    assert storage.lane is (None if trouble else lane)


def test_a_move_lets_no_later_call_of_its_lane_pass_unchecked():
    storage, lane = Storage(SIZE), Timeline("downloads")
    assert enter((storage, 0, 0, MOVE), lane) == []
    assert (storage.lanes, storage.lane) == ([lane], None)
