"""Trying a candidate on real traffic, and stopping it if it is worse.

trial    the two versions, and who gets which
"""
