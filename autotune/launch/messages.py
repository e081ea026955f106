"""Defines the messages between the driver and a node supervisor. They come in this order.

    driver:      a NodeTask, through the pipe, since an argument would show its secrets to every user
    supervisor:  Ready, or Refused
    driver:      the first node's address and port, as JSON, once every node is ready
    driver:      DUMP_STACKS, if the trial hangs
    supervisor:  StacksDumped
    supervisor:  Ended

These are plain dataclasses, because a supervisor starts for every trial and should import little.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import TypeVar

from autotune.launch.program import Program

EVENT_PREFIX = "\x1eautotune:"  # events share a pipe with the ranks' output
DUMP_STACKS = "dump"


@dataclass(frozen=True, kw_only=True)
class NodeTask:
    """Tells each node of a trial what to run."""

    nodes: int
    ranks_per_node: int
    devices: Sequence[int]  # indices into the node's visible GPUs; empty for CPU ranks
    program: Program

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @staticmethod
    def from_json(text: str) -> "NodeTask":
        fields = json.loads(text)
        return NodeTask(**fields | {"program": Program(**fields["program"])})


@dataclass(frozen=True, kw_only=True)
class Event:
    node: str  # the name of the node that sent it

    def to_json(self) -> str:
        return json.dumps([type(self).__name__, asdict(self)])

    @staticmethod
    def from_json(text: str) -> "Event":
        kind, fields = json.loads(text)
        return _EVENT_TYPES[kind](**fields)


@dataclass(frozen=True, kw_only=True)
class Ready(Event):
    """The node's GPUs are idle, and a port is reserved for torchrun."""

    host: str
    port: int
    ranks: list[int]  # the global ranks that will run on this node


@dataclass(frozen=True, kw_only=True)
class Refused(Event):
    """The node cannot run trials."""

    reason: str


@dataclass(frozen=True, kw_only=True)
class StacksDumped(Event):
    stuck_ranks: list[int]  # These printed no stack, because they are stopped or blocked in the kernel.


@dataclass(frozen=True, kw_only=True)
class Ended(Event):
    status: int
    oom_kills: int = 0  # processes that the kernel killed for memory meanwhile, ours or not
    signalled: bool = False  # the supervisor itself got SIGTERM, SIGINT or SIGHUP


_EVENT_TYPES = {kind.__name__: kind for kind in (Ready, Refused, StacksDumped, Ended)}

E = TypeVar("E", bound=Event)


def of_type(kind: type[E], events: Iterable[Event]) -> list[E]:
    return [event for event in events if isinstance(event, kind)]
