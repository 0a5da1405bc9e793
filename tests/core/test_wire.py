"""Arrays that cross in shared memory."""

import io
import os
import tempfile

import numpy as np

from ferry_core import wire


def test_a_borrowed_array_stays_whole_while_it_is_held_and_its_place_is_reused_afterwards():
    with tempfile.TemporaryFile() as file:
        lender, borrower = wire.Arena(file.fileno()), wire.Arena(file.fileno(), borrows=True)

        def cross(message, source, target):
            pipe = io.BytesIO()
            wire.send(pipe, message, source)
            return wire.receive(io.BytesIO(pipe.getvalue()), arena=target)

        held, random = {}, np.random.RandomState(0)
        for turn in range(200):
            size = random.randint(1, 4) * wire.Arena.SMALLEST + 1
            held[turn] = cross(np.full(size, turn, np.uint8), lender, borrower)[1:]
            held.pop(turn - random.randint(3), None)
            held.pop(turn - 3, None)
            assert (cross(np.full(size, 255, np.uint8), borrower, lender) == 255).all()
            assert all((array == number).all() for number, array in held.items())
        assert os.fstat(file.fileno()).st_size < 32 * wire.Arena.SMALLEST
