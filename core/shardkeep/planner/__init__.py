"""Who holds, writes and reads which box of which entry. Pure: no I/O, no collectives, no torch."""
