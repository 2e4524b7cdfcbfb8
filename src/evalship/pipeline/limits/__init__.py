"""When a call may start.

limiter    what a call asks for its turn
allowance  the `limits` that a suite sets
crowding   the limits that a server's 429s reveal
line       where calls wait
"""
