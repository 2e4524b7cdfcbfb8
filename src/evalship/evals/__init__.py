"""Running cases, and deciding what the results mean.

runner, targets, judges       a run: what is called, and who grades it
result, runs, journal         what it found, and how that is stored
gate, compare                 a run beside its baseline, or beside another
audit, route, cache_audit     whether to believe a judge, a router or the semantic cache
live, promote                 a suite in production, and its failures as new cases
"""
