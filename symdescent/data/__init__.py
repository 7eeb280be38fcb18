"""Data input.

`sources` looks up a value by name, `containers` converts it to a NumPy array, and `values` validates it as
float64 or as labels. `large` and `dask_blocks` handle the containers that are not converted as a whole.
`libraries` identifies a container's library. For a path, `files` reads the table.
"""

from symdescent.data.sources import Data

__all__ = ["Data"]
