"""without_levels.py ARGUMENT...: run asctool without computing A-weighted levels, to measure their cost."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # as the command does, before NumPy is imported
os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")

from asctool.cli.program.main import main
from asctool.features import stretch

stretch.compute_a_levels = lambda signals, _: [None] * len(signals)
main()
