"""Time calls of one command from Python, and print their seconds. It must run with any release's package.

python timed_calls.py COMMAND CALLS    # CALLS is a JSON list of [arguments, keywords]
"""

import json
import sys
import time
from contextlib import redirect_stdout

import seg_uncertainty as su

if __name__ == "__main__":
    command, calls = sys.argv[1:]
    for arguments, keywords in json.loads(calls):
        start = time.perf_counter()
        with redirect_stdout(sys.stderr):
            getattr(su, command.replace("-", "_"))(*arguments, **keywords)
        print(time.perf_counter() - start)
