"""`evalship.step`: marking the parts of an app, so that a run is seen as one tree of steps.

`marker` is the decorator and the block, and `values` copies what goes in and comes out.
"""

from evalship.instrument.marker import step

__all__ = ["step"]
