"""Static graphs: programs that are built first and run later.

Outside a guard, a declared operator appends itself to a `Program` instead of running. A run calls
the same operators on tensors, so gradients come from the tape, and a recurring run is planned.
"""

from gpugraph.static import builder as builder  # importing it turns building on
