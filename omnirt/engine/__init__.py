"""The front end: plans and supervises the workers, admits requests and follows each to its end."""
