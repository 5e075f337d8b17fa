"""What was made of a launch command. It is saved in the report, so it holds none of the command's arguments."""

from typing import Literal

from msgspec import Struct

Reading = Literal["fully", "partly", "no"]

# Of what may be assumed, those that are looked for again.
A_RANK_PER_GPU = "a rank for each GPU"
ANY_HOSTS_WILL_DO = "the command starts alike on whichever hosts are chosen"
THE_PYTHON_IS = "the job's Python is "


class Program(Struct):
    name: str  # a script's path as it was typed, or a module
    is_module: bool = False
    folder: str | None = None  # where the ranks start, if that is known


class Layout(Struct, kw_only=True):
    """What a launcher that runs on each node, such as torchrun, is told of the whole job."""

    launcher: str = "torchrun"
    least: int = 1  # of nodes, as it calls its own copies
    most: int = 1
    static: bool = True  # each copy is told its node rank
    node_rank: int | Literal["task", "node"] = 0  # or the number that Slurm gives its task or node
    master: str | None = None
    alone: bool = False  # each copy finds a port of its own, and meets no other
    processes: int | None = None  # in all, where the launcher shares them out
    copies: list[int] = []  # on each node, where we know what starts them
    more_may_join: bool = False  # from other steps of the allocation
    hands_out_name: bool = False  # the ranks find rank 0 by its node's full name, as under c10d without --local-addr
    hosts_by_name: bool = False  # a copy hosts the meeting only if its node's name leads to the master's address


class Understood(Struct, kw_only=True):
    launcher: str = ""
    read: Reading = "no"
    program: Program | None = None
    in_container: bool = False  # the ranks run in one that the command starts
    assumed: list[str] = []  # what stands in for the parts that were not read
    opaque: bool = False  # something unread stands before the ranks, and may change any of their settings
    python_guessed: bool = False  # so what the interpreter lacks says nothing about the job
    layout: Layout | None = None
