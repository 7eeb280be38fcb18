"""The search for cells by their first byte agrees with trimming every cell."""

import random

import pyarrow as pa
import pytest

from symdescent.data.cells import PADDING
from symdescent.data.tables import _find_cells_equal_to


@pytest.mark.parametrize("text", ["", "y", "2θ", "θ", "£"])
def test_equal_cells_are_found_in_sliced_and_chunked_columns(text):
    rng = random.Random(0)
    pieces = ["", "", "y", "2", "θ", "£", "1.5", *PADDING]
    for _ in range(100):
        chunks = [
            ["".join(rng.choices(pieces, k=rng.randrange(4))) for _ in range(rng.randrange(12))]
            for _ in range(rng.randrange(4))
        ]
        column = pa.chunked_array(chunks, pa.string()).slice(rng.randrange(3))
        expected = [cell.strip(PADDING) == text for cell in column.to_pylist()]
        assert _find_cells_equal_to(column, text).tolist() == expected
