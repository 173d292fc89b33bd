"""`python -m omnirt.platforms.probe NAME` prints a device's free and total bytes."""

import sys

from omnirt.errors import first_line
from omnirt.platforms.discovery import load_platform

if __name__ == "__main__":
    try:
        free, total = load_platform(sys.argv[1]).memory()
    except Exception as error:
        sys.exit(first_line(error))
    print(f"\n{free} {total}")  # on a line of its own, whatever a driver has printed
