"""The rows of a penalty's table, which Python and native code share. This module imports nothing."""

ROW_COUNT = 6
L1_WEIGHT, SQUARED_L1_WEIGHT, GROUP_WEIGHT, GROUP_ID, LOWER, UPPER = range(ROW_COUNT)  # group 0 means none
