"""The pure logic of sharing a device: what calls cost, and whose turn it is."""

import math

from aclasync._core import costs
from aclasync._core.command import NOTHING, Command, Join
from aclasync._core.costs import Cost, Costs, cost_of
from aclasync._core.states import WITHDRAWN
from aclasync._core.urgency import Turns, hurry_those_ahead


def test_calls_are_alike_within_a_power_of_two():
    kind = cost_of("k", 64, [b"\x04", None]).kind
    assert cost_of("k", 127, [b"\x07", object()]) == (kind, 127)
    for other in [("j", 64, [b"\x04"]), ("k", 128, [b"\x04"]), ("k", 64, [b"\x08"])]:
        assert cost_of(*other).kind != kind
    assert cost_of("k", 0).units == 1


def test_costs_rise_at_once_if_exact_and_fall_by_halves():
    known = Costs()
    assert known.seconds(Cost("k", 1)) == math.inf
    changes = [(8, False, 8), (99, False, 8), (17, True, 17), (3, True, 10)]
    noise = [(14, False, 10), (14, True, 11), (7, False, 10)]
    for took, is_exact, expected in changes + noise:
        known.learn(Cost("k", 2), took, is_exact=is_exact)
        assert known.seconds(Cost("k", 4)) == 2 * expected


def test_the_oldest_kind_is_forgotten(monkeypatch):
    monkeypatch.setattr(costs, "_MAX_KINDS", 2)
    known = Costs()
    for kind in "abbc":
        known.learn(Cost(kind, 1), 1, is_exact=True)
    assert [known.seconds(Cost(kind, 1)) for kind in "abc"] == [math.inf, 1, 1]


def command(priority, scope="a scope", deps=None):
    made = Command(NOTHING, scope)
    made.priority, made.deps = priority, deps
    return made


def turns_of(commands):
    turns = Turns()
    for each in commands:
        turns.add(each)
    return turns


def drain(turns):
    return [turns.pop() for _ in iter(turns.first, None)]


def test_the_most_urgent_goes_first_and_equal_scopes_take_turns():
    commands = [command(*c) for c in [(-1, "a"), (0, "a"), (0, "a"), (0, "b"), (0, "b"), (1, "b")]]
    assert drain(turns_of(commands)) == [commands[n] for n in (5, 1, 3, 2, 4, 0)]


def test_a_command_has_one_turn_unless_it_has_ended():
    turns = turns_of(commands := [command(0) for _ in range(4)])
    commands[0].state, commands[3].priority = WITHDRAWN, 1
    turns.add(commands[3])
    turns.add(commands[1])
    assert drain(turns) == [commands[n] for n in (3, 1, 2)]
    assert not turns
    assert not any(each in turns for each in commands)


def test_urgency_passes_through_a_join_and_never_falls():
    join, idle, urgent = Join(), command(-2), command(1)
    join.deps = [idle, urgent]
    assert list(hurry_those_ahead(command(-1, deps=[join]))) == [join, idle]
    assert (idle.priority, urgent.priority) == (-1, 1)
    assert list(hurry_those_ahead(command(-1, deps=[join]))) == []
