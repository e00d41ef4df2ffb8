"""Consistency of the loop

These compare one part of the loop with another: forward with backward, one optimizer with the
next, and training with evaluation and with saving.
"""
