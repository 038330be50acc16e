"""Generate: carry out a `Plan`, report a `Step`."""

import sys
from pathlib import Path

# `make wheel` puts llama-cpp-python here, where it cannot overwrite another program's.
_BUNDLED = Path(__file__).with_name("_bundled")
if _BUNDLED.is_dir():
    sys.path.insert(0, str(_BUNDLED))
