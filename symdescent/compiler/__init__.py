"""Target-independent passes: storage formats, contractions and the schedule."""
