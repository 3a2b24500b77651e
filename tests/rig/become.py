"""Lets `Child`, which starts Python modules, start any command."""

import os
import sys

os.environ["PYTHONPATH"] = os.environ.pop("RIG_PYTHONPATH")
os.execvp(sys.argv[1], sys.argv[1:])
