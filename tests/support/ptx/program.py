"""A kernel, decoded once: its variables' places, and its basic blocks in the order in which they should run."""

from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np

from tests.support.ptx import KernelError
from tests.support.ptx.instructions import WAITS_FOR, access_size, decode, split
from tests.support.ptx.operands import Operands
from tests.support.ptx.syntax import TYPES, Statement, parse


@dataclass(eq=False)
class BasicBlock:
    """Instructions with no branch between them. Threads wait at its start for all that any of them needs."""

    steps: list = field(default_factory=list)  # Each has a function, its statement, and the names that die with it.
    waits: dict = field(default_factory=dict)  # From `warp` or `block` to the first statement that waits for it.
    condition: object = None  # Reads the predicate that chooses the first of two successors.
    successors: list = field(default_factory=list)  # None if its threads exit.
    inputs: set = field(default_factory=set)  # The registers that it reads before it writes them.
    outputs: set = field(default_factory=set)  # Those that it writes and that some basic block has as an input.
    last_use: dict = field(default_factory=dict)  # For each register, the index of a step.
    rank: int = 0


class Program:
    def __init__(self, text, name):
        kernel = parse(text, name)
        self.parameters = kernel.parameters
        self.tables = []  # The global variables' memory.
        self.sizes = Counter()  # Of a thread's local variables and of a block's static shared ones.
        self.shared_cell = min([8, *filter(None, map(access_size, kernel.statements))])
        operands = Operands(kernel.parameters, self._place(kernel.variables))
        blocks = _basic_blocks(_without_guards(kernel.statements), operands)
        # The types of the registers that carry a value from one basic block to another.
        self.lasting = {name: operands.type_of(name) for block in blocks for name in block.inputs}
        _free_registers_early(blocks, set(self.lasting))
        self.entry = blocks[0]
        for rank, block in enumerate(_running_order(self.entry)):
            block.rank = rank

    def _place(self, variables):
        """Return each variable's address. Dynamic shared memory, which has no size here, follows the static."""
        addresses = {}
        for space, name, alignment, contents in sorted(variables, key=lambda each: not len(each.contents)):
            if space in ("shared", "local"):
                addresses[name] = -(-self.sizes[space] // alignment) * alignment
                self.sizes[space] = addresses[name] + len(contents)
            else:
                room = np.empty(len(contents) + alignment, np.uint8)
                table = room[-room.ctypes.data % alignment :][: len(contents)]
                table[:], addresses[name] = contents, table.ctypes.data
                self.tables.append(table)
        return addresses


load = lru_cache(maxsize=512)(Program)


def _without_guards(statements):
    """Leave a guard only on branches, by branching around any other statement that has one."""
    for index, (guard, opcode, operands) in enumerate(statements):
        if guard and split(opcode).name != "bra":
            yield Statement(guard[1:] if guard[0] == "!" else f"!{guard}", "bra", [f"after {index}"])
            yield Statement("", opcode, operands)
            yield Statement("", "label", [f"after {index}"])
        else:
            yield statements[index]


def _basic_blocks(statements, operands):
    blocks, labelled = [BasicBlock()], {}
    for statement in statements:
        block, name = blocks[-1], split(statement.opcode).name
        operands.reads, operands.writes = [], []
        if statement.opcode == ".reg":
            operands.declare(*statement.operands)
        elif name == "label":
            blocks.append(labelled.setdefault(statement.operands[0], BasicBlock()))
            block.successors = [blocks[-1]]
        elif name == "bra":
            blocks.append(BasicBlock())
            block.successors = [labelled.setdefault(statement.operands[0], BasicBlock())]
            if statement.guard:
                block.condition = operands.reader(statement.guard, TYPES["pred"])
                block.successors.append(blocks[-1])
                _note_registers(block, operands)
        elif name in ("ret", "exit"):
            blocks.append(BasicBlock())
        elif statement.opcode != ".pragma":
            try:
                function = decode(statement, operands)
            except KernelError as error:
                raise KernelError(f"{error}: `{statement}`") from None
            _note_registers(block, operands)
            block.steps.append((function, statement, []))
            if name in WAITS_FOR:
                block.waits.setdefault(WAITS_FOR[name], statement)
    return blocks


def _note_registers(block, operands):
    block.inputs.update(each for each in operands.reads if each not in block.outputs)
    block.outputs.update(operands.writes)
    block.last_use |= dict.fromkeys(operands.reads + operands.writes, len(block.steps))


def _free_registers_early(blocks, lasting):
    """Most registers matter for a few instructions. Dropping them keeps the others in the processor's cache."""
    for block in blocks:
        block.outputs &= lasting
        for name, index in block.last_use.items():
            if name not in block.outputs and index < len(block.steps):
                block.steps[index][2].append(name)


def _running_order(entry):
    """Order the basic blocks so that threads that part ways meet again early, whatever the order of the text.

    Each comes after all that lead to it, and a loop's body before what follows the loop. Only speed depends on this.
    """
    order = _reverse_postorder(entry, lambda block: 0)
    position = {block: index for index, block in enumerate(order)}
    predecessors = {block: [] for block in order}
    for block in order:
        for successor in block.successors:
            predecessors[successor].append(block)
    depth = Counter()  # How many loops a basic block is in.
    for header in order:
        if pending := [each for each in predecessors[header] if position[each] >= position[header]]:
            loop = {header}
            while pending:
                if (block := pending.pop()) not in loop:
                    loop.add(block)
                    pending += predecessors[block]
            depth.update(loop)
    return _reverse_postorder(entry, lambda block: depth[block])


def _reverse_postorder(entry, key):
    """Of two successors, the one with the greater key comes first."""
    finished, seen, path = [], {entry}, [entry]
    while path:
        if unseen := [each for each in path[-1].successors if each not in seen]:
            path.append(min(unseen, key=key))
            seen.add(path[-1])
        else:
            finished.append(path.pop())
    return finished[::-1]
