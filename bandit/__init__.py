"""An epsilon-greedy bandit: plain numbers in, an arm out. It is seeded, and has no clock.

`bandit.py` chooses. Its parts are `epsilon.py` (exploring), `estimate.py` (the arms' speeds),
`quarantine.py` (slow arms), `probe.py` (their recovery) and `change.py` (the reset on a new task).

Costs are counted in *passes*: multiples of what the target takes for one token with no draft.
An arm that yields 1.5 tokens a pass is 1.5 times as fast as target-only, on a busy machine too.
"""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
