"""For the processes that tests start. Collecting torch's objects, on import and at exit, is a quarter of their time."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
