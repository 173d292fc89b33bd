"""Runs a script, and ends it before it looks up or connects to anything but 127.0.0.1."""

import os
import runpy
import sys


def watch(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto"):
        host = arguments[1][0]
    else:
        return
    if host != "127.0.0.1":
        print(f"the script reached for {host}", file=sys.stderr, flush=True)
        os._exit(70)  # A library might swallow an exception.


sys.addaudithook(watch)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
