"""Answering a question with the reply to an earlier one that means the same.

cache        finding and adding questions, which `evalship.cache.semantic` stores
matching     whether two questions want the same answer, by `evalship.providers.semantic`
differences  what tells two questions apart without a model
worker       the thread that does all of that, off the event loop
"""
