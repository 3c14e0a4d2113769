"""Data sets: reading them, preprocessing them and sharing them among clients."""
