from judged import suite

__all__ = ["suite"]
