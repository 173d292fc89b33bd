import json
import os
import re
import subprocess
import sys
from datetime import datetime

NOISY = """
import logging, threading, warnings
from omnirt import logs
logs.configure("worker")
logs.request_id.set("abc")
logging.getLogger("omnirt.stage").info("two\\nlines")
warnings.warn("warned")
print("printed")
thread = threading.Thread(target=lambda: 1 / 0)
thread.start()
thread.join()
raise KeyError("fatal")
"""


def run_noisy_process(log_format):
    environment = os.environ | {"OMNIRT_LOG_FORMAT": log_format}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([sys.executable, "-c", NOISY], env=environment, **options).stdout


def test_in_json_every_line_is_an_object_whoever_wrote_it():
    logged, warned, printed, thread, fatal = map(json.loads, run_noisy_process("json").splitlines())
    expected = {"level": "info", "source": "worker", "message": "two\nlines", "request_id": "abc"}
    assert expected.items() <= logged.items()
    assert "warned" in warned["message"] and printed["message"] == "printed"
    assert "ZeroDivisionError" in thread["traceback"] and fatal["traceback"].endswith("KeyError: 'fatal'")


def test_in_text_a_line_starts_with_its_time_source_and_request():
    before = datetime.now().replace(microsecond=0)
    time = re.match(r"(\S+ \S+) worker: \[abc\] two\n", run_noisy_process("text"))[1]
    assert before <= datetime.fromisoformat(time) <= datetime.now()
