from traced import client, disk, fail, failures, traces, wait_days

__all__ = ["client", "disk", "fail", "failures", "traces", "wait_days"]
