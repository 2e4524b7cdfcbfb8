"""The semantic cache: answering a question with the reply to an earlier one that means the same.

A lookup (`cache`) finds stored questions (`store`) with nearby vectors (`index`), discards those
that differ in a number, a name or the like (`differences`), and has a model confirm the match
(`matching`, `verifier`). `evalship cache audit` is `command` and `audit`.

Import the modules themselves. Several load NumPy or FAISS, which would slow every start.
"""
