"""Trying a candidate on real traffic, and stopping it if it is worse.

trial           the two versions, and who gets which
gated           `serve --gated`, for a suite and its canary
candidate       loading the candidate in production, or doing without it
split, shadow   sending requests to the candidate
requests        reading what came of them, from the traces
evidence        which of those count, and what they are compared with
verdict         what the evidence shows
figures         both sides' figures, as JSON and in words
state           stops and restarts, in the trace store
watch           the automatic stop
status          all of that for one suite, for `command` and `report`
"""
