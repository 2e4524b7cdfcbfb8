"""What commands share.

options    their common options
output     where their reports go
loop       the steps of `run`, `gate`, `baseline` and `compare`
"""
