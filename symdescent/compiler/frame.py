"""The calling convention of every kernel: `kernel(frame, x, out)`.

`x` is the flat parameter vector and `out` receives the outputs. The frame is an int64 array with all other
arguments: this header, followed by the slots that `compiler.inputs` describes.
"""

FUNCTION = 0  # the address to call: the kernel, or a callback that distributes the rows among workers
FAILED = 1  # set by a callback that raised; `out` then holds NaN, and the solver should return
STAGE = 2  # the one stage to run, or EVERY_STAGE
FIRST_ROW = 3  # the first row of a single stage, zero-based
STOP_ROW = 4  # its end, exclusive
TILE = 5  # rows in a tile
WORK = 6  # the address of the arrays that outlive a stage
SUMS = 7  # where sums over rows accumulate: WORK, or a block's private copy of its prefix
SCRATCH = 8  # the address of this thread's tiles
DIRECTION = 9  # the address of v, in a Hessian-vector product
HEADER_SIZE = 10

EVERY_STAGE = -1
LANES = 8  # float64 values in a vector, on every processor, so that sums are taken in the same order
