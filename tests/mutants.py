"""Checks the power of the state machines: ``python -m tests.mutants [part of a name ...]``.

Plants one bug at a time in a copy of the package, and runs the tests in `CATCHERS` against it.
The exit status is 1 if they pass with any bug in place, or fail with none.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
TIMEOUT = 600  # seconds for one run of the machines
# The machines seldom make a burst, fill the pool or hand busy memory on, and they do not see who
# goes first on a device.
CATCHERS = (
    "tests/core/test_timelines.py",
    "tests/behaviour/commands/test_priorities.py",
    "tests/behaviour/memory/test_reuse.py",
    "tests/behaviour/memory/test_stepping_aside.py",
    "tests/behaviour/commands/test_bursts.py",
    "tests/behaviour/scopes/test_memory_limit_and_pool.py",
    "tests/machines",
)
PATIENCE = 10  # seconds after which a machine calls a wait a hang


class Mutant(NamedTuple):
    name: str
    module: str
    old: str
    new: str

    def applied(self, root):
        """Return the module's text with the bug in it."""
        text = (root / "aclasync" / self.module).read_text()
        if (count := text.count(self.old)) != 1:
            raise LookupError(f"{self.name}: {self.module} has {self.old!r} {count} times")
        return text.replace(self.old, self.new)


# For each module: the bug, the text that it replaces, and what it puts there.
_BUGS = {
    "_core/hazards.py": [
        ("missing edge from the last writer", "found.append(self.writer)", "pass"),
        ("missing edge from readers", "self.readers.append(command)", "pass"),
        (
            "a split forgets the uses",
            "for lo, hi, writes, command in parts",
            "for lo, hi, writes, command in ()",
        ),
        (
            "a sweep forgets the readers",
            "[reader for reader in self.readers if reader.state < SUBMITTED]",
            "[]",
        ),
        ("disjoint views conflict", "if part[0] < hi and lo < part[1] and (", "if ("),
    ],
    "_core/invalid.py": [
        ("a repair mends the bytes after it", "if hi < last[1]:", "if False:"),
    ],
    "_core/timelines.py": [
        ("no order across lanes", "        lanes.append(other)\n", "        pass\n"),
        ("a write overtakes a reader", "used if writes else allocation.written", "written"),
        ("no order in unordered lanes", "[lane], not lane.out_of_order", "[lane], True"),
        ("reused memory is not followed", "if allocation.earlier:", "if False:"),
        (
            "a call passes a held one",
            "None if is_held_up or use[3] == MOVE else lane",
            "lane",
        ),
        ("a call passes a move", "is_held_up or use[3] == MOVE", "is_held_up"),
    ],
    "_core/order.py": [
        ("wait_for is ignored", "found += commands_among(command.after)", "pass"),
        ("the host ignores the driver", "found += points_ahead(use)", "pass"),
        ("no new edges after a withdrawal", "conflicting(follower, before)", "()"),
        ("a cut-short result stays valid", "if spoiled:", "if False:"),
    ],
    "_core/graph.py": [
        ("a withdrawn writer hides earlier commands", "elif other.predecessors:", "elif False:"),
    ],
    "_core/withdrawal.py": [
        ("a needed command is withdrawn", "_is_needed(command, verdicts)\n", "False\n"),
        (
            "earlier contents are lost",
            "not is_begun and _has_contents(allocation, command)",
            "False",
        ),
        ("a need behind another writer is missed", "if allocation.is_coarse:", "if False:"),
    ],
    "_core/failures.py": [
        ("invalid bytes can be read", "if mode & READS and allocation.invalid and", "if False and"),
        (
            "a region's write mends its gaps",
            "(REPLACES if failure is None else WRITES)",
            "WRITES",
        ),
        ("a failed event can be followed", "if other.state == FAILED and", "if False and"),
        (
            "a pending repair is overlooked",
            " and not is_being_written(allocation, lo, hi)",
            "",
        ),
    ],
    "_core/lifetime.py": [
        (
            "early release under a command",
            "DOOMED or self.commands or",
            "DOOMED or",
        ),
        (
            "early release while retained",
            "self.commands or self.retains or self.dependents",
            "self.commands or self.dependents",
        ),
        ("early release under an image", "self.retains or self.dependents:", "self.retains:"),
        ("early release under a point", "self.last_points() if self.context.active else ()", "()"),
    ],
    "_core/budget.py": [
        (
            "adopt leaves the reservation",
            "account._set_reserved(max(account.reserved - nbytes, 0))",
            "pass",
        ),
    ],
    "_backend/calls.py": [
        ("a borrow ignores other queues", "if other is not queue:", "if False:"),
    ],
    "_engine/submission.py": [
        ("a burst is never flushed", "self._inbox.nudge_after_yield()", "pass"),
        ("a kept event ends late", "if lane.last_event() is not None:", "if False:"),
        ("a lane follows no other", "lane.driver.follow(lane.queue, [end])", "pass"),
        ("an unordered lane has no barrier", "lane.driver.follow(lane.queue, ())", "pass"),
        (
            "a lane's failure is not inherited",
            "lane.waits.append((self._context.latest, last))",
            "pass",
        ),
    ],
    "_engine/completion.py": [
        ("a full queue is never fed again", "if lane.waiting:", "if False:"),
        ("data is used with no wait", "lane.driver.acknowledge(events)", "pass"),
    ],
    "_engine/backlog.py": [
        (
            "quick calls flood the driver",
            "return count < _FEWEST or self.limit == math.inf",
            "return True",
        ),
    ],
    "_core/urgency.py": [
        ("urgency stops at a join", "type(other) is Join and not other.has_priority", "False"),
        ("one scope has every turn", "command.owner or command.place", "None"),
    ],
    "_engine/lanes.py": [
        ("every marker is trusted", "is_plain and self.driver.markers_tell_failures", "is_plain"),
    ],
    "_engine/steps.py": [
        ("calls are not chained", "if lane.out_of_order and count:", "if False:"),
    ],
    "_engine/waiting.py": [
        (
            "a cancelled write is left running",
            "await self.wait_shielded([point], interruption)",
            "pass",
        ),
    ],
    "_memory/pool.py": [
        ("the pool does not count", "= self.total + capacity,", "= self.in_use + capacity,"),
        ("a kept map's memory is reused", "        if block.leases:", "        if False:"),
        (
            "reservations do not protect",
            "sum(sizes)\n        if account.room() < nbytes:",
            "sum(sizes)\n        if self.in_use + nbytes > self.root.reserved:",
        ),
    ],
    "_memory/ways.py": [
        (
            "no wait for closing tensors",
            "            if self._will_close(request, lives, is_last_hope=is_last_hope):",
            "            if False:",
        ),
        (
            "a closed tensor keeps its room from a command",
            "(life.state == DOOMED and life.will_close)",
            "False",
        ),
    ],
    "_memory/room.py": [
        ("a later reservation fails a command", "each.reserved_at >= command.serial", "False"),
    ],
    "_memory/items.py": [
        (
            "a command waits for its item's turn",
            "request.check is None or not request.account.is_early",
            "not request.asker.is_early",
        ),
    ],
    "_memory/line.py": [
        (
            "the last to ask is served first",
            "(_place_of(request), next(self._arrivals),",
            "((), -next(self._arrivals),",
        ),
        ("a tensor comes straight back", "self.has_claimant |= request.has_claim", "pass"),
    ],
    "_memory/eviction.py": [
        (
            "spill_limit is ignored",
            "spiller.limit - spiller.spilled if counts else math.inf",
            "math.inf",
        ),
        ("a tensor spills under its commands", " or self._is_busy(storage, request.command)", ""),
        ("a closing scope's tensors stay", "storage.state == DOOMED and", "storage.state and"),
    ],
    "_memory/steps.py": [
        ("temporary copies leak", "self._allocator.loans.cancel(self._request, [point])", "pass"),
    ],
    "_memory/staging.py": [
        ("a staging block is reused early", "if block.point.state >= DONE:", "if True:"),
    ],
    "_memory/storage.py": [
        ("devices share parts of a buffer", "self.is_coarse = True", "pass"),
    ],
    "_resources/resource.py": [
        ("the last release does not close", "self._runtime.dispatcher.later(life.settle)", "pass"),
        ("aclose hides a leak", "raise life.leak()", "return"),
    ],
    "_resources/access.py": [
        ("a map is not written back", "if is_in_place or not self._writes:", "if True:"),
    ],
    "_resources/borrow.py": [
        ("a borrow is not copied back", "self._copies(back=True)", "()"),
        ("a kept slice's memory is reused", "block.never_reuse()", "pass"),
    ],
    "_commands/aligned_copies.py": [
        (
            "a misaligned view is not copied back",
            "if modes[storage, lo, hi] == UPDATE:",
            "if False:",
        ),
    ],
    "_resources/arguments.py": [
        ("a launch does not hold its sampler", "keeps.append(life_of(arg))", "pass"),
    ],
    "_recordings/recorder.py": [
        ("a recording lets its program go", "self._keep(kernel.life)", "pass"),
    ],
    "_recordings/state.py": [
        ("a recording closes under its calls", "[self, *roots]", "[*roots]"),
        (
            "a recording mixes up views of one tensor",
            "(view.storage, view.layout.offset, view.readonly)",
            "(view.storage, view.readonly)",
        ),
    ],
    "_recordings/plan.py": [
        (
            "a recording keeps its old numbers",
            "if numbers != self._numbers:",
            "if not self._numbers:",
        ),
    ],
    "_recordings/portions.py": [
        (
            "a recording's long replay drops calls",
            "batch.append(call)",
            "batch.append(call if len(batch) < PORTION - 4 else lambda queue, events: None)",
        ),
        ("a replay's portions swap", "self.batches.popleft()", "self.batches.pop()"),
    ],
    "_recordings/playback.py": [
        (
            "a recording keeps its temporaries",
            "        super().release()\n",
            "",
        ),
    ],
    "_scopes/teardown.py": [
        ("the oldest closes first", "for life in reversed(lives):", "for life in lives:"),
        ("nothing is withdrawn", "_withdraw_all_but_lasting(runtime, owner, lives)", "pass"),
        ("a lasting write is withdrawn", "bool(lasting_writes(command, owner))", "False"),
        ("a normal end withdraws", "if not early:", "if False:"),
        ("a scope hides a leak", "leaks.append(life.leak())", "pass"),
        (
            "a scope hides a failure",
            "errors += [error for error, _ in owner.unseen.values()]",
            "pass",
        ),
        ("a draining scope takes new work", "life.state = DRAINING", "pass"),
    ],
    "_scopes/scope.py": [
        (
            "adopt leaves an image's tensor",
            "for part in (life, *life.needs):",
            "for part in (life,):",
        ),
    ],
    "_memory/spill.py": [
        ("a stale host copy is trusted", " and storage.writer is _NOBODY", ""),
    ],
    "_memory/reclaim.py": [
        (
            "unreachable tensors stay open",
            "self._dropped.append(watch)",
            "pass",
        ),
    ],
    "_scopes/scope_base.py": [
        ("a reservation outlives its scope", "owner.account.end()", "pass"),
        ("children outlast a failed parent", "child._nest.cancel_scope.cancel()", "pass"),
    ],
    "_streams/reader.py": [
        ("a buffer is refilled under an item", "if snapshot is not None:", "if False:"),
    ],
    "_streams/pipeline.py": [
        (
            "undelivered results stay open",
            "(item := self.items.pop()).discard_result()",
            "item = self.items.pop()",
        ),
    ],
}
MUTANTS = [Mutant(name, module, *edit) for module, bugs in _BUGS.items() for name, *edit in bugs]


def run_machines(root):
    """Return why the machines fail in the tree at ``root``, or ``None`` if they pass."""
    command = [sys.executable, "-B", "-m", "pytest", *CATCHERS, "-xq", "--tb=no", "-rfE"]
    env = os.environ | {"MACHINE_PATIENCE": str(PATIENCE), "COLUMNS": "200"}
    try:
        run = subprocess.run(
            command, cwd=root, env=env, timeout=TIMEOUT, capture_output=True, text=True
        )
    except subprocess.TimeoutExpired:
        return "a hang"
    if run.returncode < 0:
        return f"a crash, with signal {-run.returncode}"
    if "+ Timeout +" in run.stdout:  # pytest-timeout has ended the process.
        return "a hang"
    # An audit fails a test in its teardown, which pytest calls an error.
    failures = re.findall(r"^(?:FAILED|ERROR) \S+::(.*)", run.stdout, re.MULTILINE)
    if run.returncode and not failures:
        raise RuntimeError(f"the machines did not run:\n{run.stdout}{run.stderr}")
    return failures[0] if failures else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="plant only bugs with one of these in their name")
    names = parser.parse_args().names
    chosen = [m for m in MUTANTS if not names or any(name in m.name for name in names)]
    if not chosen:
        parser.error(f"no bug has any of {names} in its name")
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        for part in ("aclasync", "tests"):
            shutil.copytree(ROOT / part, root / part, ignore=shutil.ignore_patterns("__pycache__"))
        shutil.copy(ROOT / "pyproject.toml", root)
        texts = [mutant.applied(root) for mutant in chosen]
        if reason := run_machines(root):
            sys.exit(f"the machines fail with no bug planted: {reason}")
        caught = 0
        for mutant, text in zip(chosen, texts, strict=True):
            path = root / "aclasync" / mutant.module
            original = path.read_text()
            path.write_text(text)
            reason = run_machines(root)
            path.write_text(original)
            caught += reason is not None
            verdict = f"caught    {mutant.name}: {reason}" if reason else f"SURVIVED  {mutant.name}"
            print(verdict, flush=True)
    print(f"{caught} of {len(chosen)} bugs were caught")
    sys.exit(caught < len(chosen))


if __name__ == "__main__":
    main()
