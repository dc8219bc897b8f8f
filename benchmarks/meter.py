"""meter.py COMMAND...: run the command, and print its wall-clock seconds, its peak memory in MB and its CPU seconds."""

import os
import sys
import time

start_time = time.perf_counter()
discard_stdout = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
process_id = os.posix_spawnp(sys.argv[1], sys.argv[1:], os.environ, file_actions=discard_stdout)
_, status, usage = os.wait4(process_id, 0)
peak_memory_mb = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
print(time.perf_counter() - start_time, peak_memory_mb, usage.ru_utime + usage.ru_stime)
sys.exit(os.waitstatus_to_exitcode(status))
