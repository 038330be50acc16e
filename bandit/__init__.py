"""Decide: plain numbers in, a choice out. Seeded, and time is passed in.

Costs are counted in *passes*: multiples of what the target takes for one token with no draft.
An arm that yields 1.5 tokens a pass is 1.5 times as fast as target-only, on a busy machine too.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
