"""Say why TensorRT refuses a graph, and shrink it for a bug report."""

import re

SERIOUS = re.compile("Error Code|ERROR|self-consistent")
"""The lines of TensorRT's log that tell of a fault."""
