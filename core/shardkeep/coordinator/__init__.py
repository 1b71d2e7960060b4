"""Communication between ranks: agreement, failure reports and bulk transfers.

Rank numbers are always relative to the process group, and no message is pickled.
"""
