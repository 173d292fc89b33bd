"""What differs between devices. `base` is the interface; `discovery` finds an implementation by name."""
