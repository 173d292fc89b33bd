"""Full-duplex sessions: for each second of input (a unit), the thinker either listens or says a few tokens.

`processor` builds the units in the front end, `thinker` runs them, and `state` holds the rules. Start with `thinker`.
"""
