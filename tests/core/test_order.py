"""The order of commands, with no driver and no loop, against a model that compares every pair."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from aclasync._core import hazards as _hazards
from aclasync._core.command import READ, REPLACE, UPDATE, Action, Command, Join
from aclasync._core.graph import behind_obstacles
from aclasync._core.lifetime import ContextState
from aclasync._core.order import Order
from aclasync._core.states import DONE, HELD, SUBMITTED, WITHDRAWN

from ..helpers.allocations import Storage, conflict

SIZE = 24
OUTCOMES = {"withdraw": WITHDRAWN, "finish": DONE, "submit": SUBMITTED}
ranges = st.tuples(st.integers(0, SIZE), st.integers(0, SIZE)).map(sorted) | st.just([0, SIZE])
uses = st.tuples(st.integers(0, 1), ranges, st.sampled_from([READ, READ, UPDATE, REPLACE]))
steps = st.one_of(
    st.tuples(st.just("call"), st.lists(uses, min_size=1, max_size=2)),
    st.tuples(st.just("call"), st.lists(uses, min_size=1, max_size=1)),
    st.tuples(
        st.sampled_from(["withdraw", "withdraw", "withdraw", "finish", "submit"]),
        st.integers(0, 30),
    ),
)


class Books(Order):
    """An order whose commands start and end when the test says so."""

    def __init__(self):
        super().__init__(ContextState())

    def call(self, *uses):
        command = Command(Action("a command", uses, tuple({use[0] for use in uses})))
        self.link(command, self.enter(command))
        return command

    def take_out(self, command, verb):
        {"withdraw": self.withdraw, "finish": self.retire, "submit": self.submit}[verb](command)
        while self.ready:
            ready = self.ready.popleft()
            if isinstance(ready, Join) and ready.state == HELD and not ready.deps:
                self.retire(ready)

    def edges(self):
        return sum(len(command.deps or ()) for command in (*self.pending, *self.internal))


def direct(command):
    """Return the commands that it follows, looking through joins."""
    return {
        member
        for other in command.deps or ()
        for member in (direct(other) if isinstance(other, Join) else [other])
    }


def clash(first, second):
    return any(conflict(a, b) for a in first.action.uses for b in second.action.uses)


@settings(derandomize=True, database=None, deadline=None, max_examples=150)
@given(st.lists(steps, min_size=30, max_size=70), st.booleans(), st.sampled_from([1, 2, 16]))
def test_commands_follow_exactly_those_that_they_conflict_with(steps, coarse, many):
    books, pending = Books(), []
    storages = [Storage(SIZE, coarse=coarse), Storage(SIZE)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_hazards, "MANY", many)
        for verb, what in steps:
            if verb == "call":
                pending.append(books.call(*[(storages[n], *span, how) for n, span, how in what]))
            elif choices := [c for c in pending if verb == "withdraw" or not c.deps]:
                pending.remove(command := choices[what % len(choices)])
                books.take_out(command, verb)
                assert command.state == OUTCOMES[verb]
            assert list(books.pending) == pending
            follows = {}
            for index, command in enumerate(pending):
                conflicts = {other for other in pending[:index] if clash(command, other)}
                assert direct(command) <= conflicts
                follows[command] = direct(command).union(*map(follows.get, direct(command)))
                assert conflicts <= follows[command]
                assert command.state == HELD


def rows_then_wholes(n):
    return [(i, i + 1, REPLACE) for i in range(n)] + [(0, n, READ)] * n


def wholes_then_rows(n):
    return [(0, n, READ)] * n + [(i, i + 1, REPLACE) for i in range(n)]


def growing_prefix(n):
    return [use for i in range(n) for use in ((i, i + 1, REPLACE), (0, i + 1, READ))]


def rows_between_wholes(n):
    return [use for i in range(n) for use in ((i, i + 1, REPLACE), (0, n, READ))]


def shrinking_suffix(n):
    return [(i, i + 1, REPLACE) for i in range(n)] + [(i, n, READ) for i in range(n)]


@pytest.mark.parametrize(
    "pattern",
    [rows_then_wholes, wholes_then_rows, growing_prefix, rows_between_wholes, shrinking_suffix],
)
def test_edges_do_not_grow_with_the_square_of_the_commands(pattern):
    def edges(n):
        books, storage = Books(), Storage(100 * n)
        for lo, hi, mode in pattern(n):
            books.call((storage, 100 * lo, 100 * hi, mode))
        return books.edges()

    assert edges(3000) < 25 * edges(300)


def test_a_command_leaves_the_graph_when_the_driver_gets_it():
    books, storage = Books(), Storage(SIZE)
    first, second = [books.call((storage, 0, SIZE, UPDATE)) for _ in range(2)]
    assert (second.deps, list(books.ready)) == ([first], [])
    books.submit(first)
    assert (second.deps, list(books.ready), list(storage.commands)) == ([], [second], [second])
    books.submit(second)
    assert [*books.pending, *books.ended, *storage.commands] == []
    assert not books.call((storage, 0, SIZE, READ)).deps
    books.retire(first)
    assert (first.state, second.state, list(books.ended)) == (DONE, SUBMITTED, [first])


@pytest.mark.parametrize("mode", [READ, UPDATE])
@pytest.mark.parametrize("pollers", [1, 3])
def test_calls_that_time_out_again_and_again_do_not_pile_up_behind_a_long_one(mode, pollers):
    books, storage = Books(), Storage(SIZE)
    long = books.call((storage, 0, SIZE, UPDATE))
    patient = books.call((storage, 0, 1, READ))
    polls = [books.call((storage, 1, SIZE, mode)) for _ in range(pollers)]
    for _ in range(200):
        books.take_out(polls.pop(0), "withdraw")
        polls.append(books.call((storage, 1, SIZE, mode)))
    assert len(long.followers) <= 2 * (pollers + 2)
    books.retire(long)
    assert {patient, polls[0]} <= set(books.ready)


def test_what_waited_for_an_obstacle_only_through_a_withdrawn_command_is_known_to_be_free():
    books, mapped, other = Books(), Storage(SIZE), Storage(SIZE)
    obstacle = books.call((mapped, 0, SIZE, UPDATE))
    obstacle.obstacle = obstacle
    copy = books.call((mapped, 0, SIZE, READ), (other, 0, SIZE, REPLACE))
    chain = [books.call((other, 0, SIZE, UPDATE)) for _ in range(3)]
    assert behind_obstacles(chain[-1:], lambda _: True) == {chain[-1]: obstacle}
    assert behind_obstacles(chain[-1:], lambda _: False) == {}
    books.take_out(copy, "withdraw")
    assert behind_obstacles(chain[-1:], lambda _: True) == {}
