"""Compiles grammars in a child process, since some schemas make llguidance overflow its stack or fill the memory.

The child runs this file as a script, so it imports nothing of omnirt.
"""

import json
import re
import resource
import subprocess
import sys
from functools import lru_cache

# The stack is well below a thread's, so that what passes here is safe in the worker.
_LIMITS = {resource.RLIMIT_CPU: 5, resource.RLIMIT_DATA: 2**29, resource.RLIMIT_STACK: 2**20, resource.RLIMIT_CORE: 0}
_LIMIT_EXCEEDED = (
    "it takes too much time or memory to compile; shorten its chains of $ref and lower its bounds on items"
)


@lru_cache(32)  # A conversation sends the same tools with every turn.
def find_invalid_grammar(grammars: tuple[str, ...]) -> tuple[int, str] | None:
    """Return the index of the first grammar that does not compile and the reason, or None if all do."""
    stdin = json.dumps(grammars).encode()
    child = subprocess.run([sys.executable, "-P", __file__], input=stdin, capture_output=True, start_new_session=True)
    if child.returncode > 0:
        raise RuntimeError(f"llguidance cannot check a schema: {child.stderr.decode(errors='replace')[-300:]}")
    errors = [json.loads(line) for line in child.stdout.splitlines()]
    if errors and errors[-1]:
        return len(errors) - 1, errors[-1]
    return (len(errors), _LIMIT_EXCEEDED) if len(errors) < len(grammars) else None


def _main() -> None:
    from llguidance import LLMatcher

    for kind, limit in _LIMITS.items():
        hard = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if hard == resource.RLIM_INFINITY else min(limit, hard), hard))
    for grammar in json.load(sys.stdin):
        failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
        print(json.dumps(_clean_error(messages[0]) if failed else ""), flush=True)
        if failed:
            return


def _clean_error(message: str) -> str:
    """Strip the location and the excerpt from an error, since they refer to a grammar that the caller never saw."""
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| (?s:.*)", "", message)
    return " ".join(cause.split())[:300]


if __name__ == "__main__":
    _main()
