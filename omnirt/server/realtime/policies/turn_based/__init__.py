"""The policy for a model that takes turns: server VAD or the client ends a turn, and a response answers it.

Start with `policy.py`, which connects the other modules. `state.py` makes the decisions.
"""
