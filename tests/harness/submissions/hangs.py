"""Starts one child in its own group and one that detaches, notes the three ids, and hangs."""

import os
import subprocess
import time
from pathlib import Path


def custom_kernel(data):
    children = [subprocess.Popen(["sleep", "100"], start_new_session=detach).pid for detach in (False, True)]
    Path(os.environ["SUBMISSION_PIDS"]).write_text(" ".join(map(str, [os.getpid(), *children])) + "\n")
    time.sleep(100)
