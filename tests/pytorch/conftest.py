import gc
import os

if os.environ.get("WITH_TORCH"):
    gc.set_threshold(400_000)  # as workers do, since torch makes many objects
else:
    collect_ignore = ["with_torch"]
