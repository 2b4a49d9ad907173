"""A user's training script, for tests that signal or launch it: script.py OUT SETTINGS_AS_JSON."""

import json
import sys

from toys import Points, Slow

import trainlab as tl

run = tl.fit(Slow(), Points(), out=sys.argv[1], **json.loads(sys.argv[2]))
print("returned", run.status, run.step)
