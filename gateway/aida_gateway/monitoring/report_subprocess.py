"""Build a monitoring report without slowing the gateway.

In a thread, a large log would contend for the GIL with every request, and its memory would stay
allocated. A large log is therefore processed in a low-priority subprocess.
"""

import logging
import os
import pickle
import subprocess
import sys

from aida_core.errors import FailedPreconditionError
from aida_gateway.failures import log_and_suppress_errors
from aida_gateway.monitoring.report import Report, build_monitoring_report
from aida_history.audit.outcomes import has_min_logged_calls
from aida_history.database.connections import connect

MIN_SUBPROCESS_ROWS = 5000
"""Below this row count, the report takes less time than starting a process."""


def build_report_isolated(database_url: str) -> Report:
    with connect(database_url) as connection:
        if not has_min_logged_calls(connection, MIN_SUBPROCESS_ROWS):
            return build_monitoring_report(connection)
    # The URL may hold a password, and other users can read a command line.
    command = [sys.executable, "-P", "-m", __name__]
    process = subprocess.run(command, input=database_url.encode(), stdout=subprocess.PIPE)
    if process.returncode or not process.stdout:
        logging.getLogger("aida.gateway").error("no report was made: try `aida monitor`")
        raise FailedPreconditionError("no report was made")
    report: Report = pickle.loads(process.stdout)  # Trusted: written by the child process.
    return report


if __name__ == "__main__":
    os.nice(10)
    with log_and_suppress_errors(), connect(sys.stdin.buffer.read().decode()) as database:
        sys.stdout.buffer.write(pickle.dumps(build_monitoring_report(database)))
