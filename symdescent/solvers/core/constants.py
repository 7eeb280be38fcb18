"""Constants that several solvers share. Native code imports this module, so it imports nothing."""

EPSILON = 2.0**-52  # machine epsilon of float64
TINY = 1e-300  # positive, but negligible in any sum: guards a division by 0
UNDERFLOW_THRESHOLD = 1e-280  # a smaller value may have lost digits to underflow in an intermediate result
DEFAULT_RELATIVE_TOLERANCE = 1e-8  # on x; about √EPSILON, the limit of what cost values can resolve
