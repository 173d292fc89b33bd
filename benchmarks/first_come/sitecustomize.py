"""With this folder on PYTHONPATH, a server works first come, first served: the baseline of `benchmarks.callers`.

A request stays due from its arrival, and nobody counts as a listener, so every stream is admitted at once.
"""

import sys

try:
    from omnirt.runtime.pace import Pace

    for name in ("served", "heard"):
        getattr(Pace, name)
        setattr(Pace, name, lambda *_: None)
except Exception as error:  # Python would only print it, and the baseline would be the usual scheduling.
    sys.exit(f"the first-come-first-served baseline no longer fits the runtime: {error!r}")
