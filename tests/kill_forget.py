"""kill_forget.py RUN OUT USER: OUT/N is RUN after a `forget` killed at its Nth change of a name."""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from trl_unlearn import forget

run, out, user = sys.argv[1:]


def die_at(number):
    changes = itertools.count()

    def hook(event, _arguments):
        if event in ("os.rename", "os.remove", "os.rmdir") and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


# Once in this process, so that each child finds every module imported.
forget(shutil.copytree(run, Path(out, "9999")), user)
for number in itertools.count():
    copy = shutil.copytree(run, Path(out, f"{number:04d}"))
    if not (child := os.fork()):
        die_at(number)
        forget(copy, user)
        os._exit(0)
    if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
        sys.exit(status)
