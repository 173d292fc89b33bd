"""The front end: plans and supervises the worker, admits requests and follows each to its end."""
