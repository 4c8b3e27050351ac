"""The form in which a graph stores a collective."""

import json

import pytest

from halay._graphs import xla
from halay._graphs.instruction import Action, Instruction, decode

FULL = Instruction(Action.ALLREDUCE, "w", (0, 2), 4, 0.5, 2.0, 2, ("a", "b"), (1,), (0, 2), "bucket 1")


@pytest.mark.parametrize("instruction", [FULL, Instruction(Action.BARRIER)])
def test_an_instruction_comes_back_as_it_was(instruction):
    assert decode(instruction.encode()) == instruction


def test_a_later_format_fails_the_op_and_says_what_to_do():
    later = json.dumps([2, "anything"]).encode()
    code, text = xla._on_execute(later, (b"", []), (b"", []))
    assert code == 3 and "format 2" in text and "Upgrade Halay" in text
