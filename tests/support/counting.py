"""A whole drafter in one file. Run as `python counting.py serve ...`, it is spectune with it."""

import sys

from spectune.runtime.draft import DraftToken
from spectune.runtime.drafters.lookup import LookupDrafter, Match
from spectune.tuner.cli import main
from spectune.tuner.loading.drafters import DRAFTERS

WITH_COUNTING = [sys.executable, "-P", __file__]


class CountingDrafter(LookupDrafter):
    """Proposes the id after the last one."""

    name = "counting"

    def search(self, sequence, suffix, parent):
        return Match(None, DraftToken(self.name, suffix[-1] + 1, 0.5))


if __name__ == "__main__":
    DRAFTERS["counting"] = lambda parts: CountingDrafter()
    main()
