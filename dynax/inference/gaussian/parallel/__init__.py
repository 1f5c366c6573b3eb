"""The Kalman passes, parallel in time (Sarkka and Garcia-Fernandez 2021).

The series is cut into blocks of about log2 T steps, and each pass has three stages:

1. Sum up each block as a map from the carry at its start to the carry at its end.
2. Compose the maps by a prefix scan, which gives every block its true start.
3. Run the ordinary sequential steps in all the blocks at once.

The scan thus supplies only the starts, and every result comes from the usual steps.
That is a test as well: each block must end where the next was told to start. Where one
does not, the scan has lost digits, and the passes refuse to answer.
"""

from dynax.inference.gaussian.parallel.backward import run_round_trip
from dynax.inference.gaussian.parallel.forward import run_forward

__all__ = ["run_forward", "run_round_trip"]
