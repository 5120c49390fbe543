"""`diff`: what changed between two lock files, and why. It reads nothing else: no spec, input, cache or remote.

locks.py      find the two files, on disk or in git
changes.py    pair their artifacts, and gather what the other modules say of each pair
reasons.py    why an artifact changed
measures.py   its accuracy, latency and size, before and after
alerts.py     what a reviewer must not miss
limits.py     how much each measure may grow
"""
