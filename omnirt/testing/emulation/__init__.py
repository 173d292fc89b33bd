"""Stand-ins for devices, on which a platform's own code runs. Only `omnirt check --emulate` and tests install them."""
