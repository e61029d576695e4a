"""Static graphs: programs that are built first and run later.

Outside a guard, a declared operator appends itself to a `Program` instead of running. A run calls
the same operators on tensors, so gradients come from the tape, and a recurring run is planned.
"""

# Importing these two turns on building, and the plans for recurrent layers.
from gpugraph.graph import chunks as chunks
from gpugraph.static import builder as builder
