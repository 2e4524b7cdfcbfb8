"""The one way to a model: route, cache, provider, guards, escalate, trace.

pipeline     the loop itself, over a `plan`
routes       which ladder of models a request goes to
memory       the exact cache, and then `semantic/`
flights      equal requests share one climb of the ladder
calls        one model's deadline and retries, under its `limits/`
guards       whether a reply may be served
valve        what of a stream may be shown
lease        whether a fresh run in this home forbids the cache
attribution  which eval a request belongs to
"""
