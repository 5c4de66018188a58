"""The experiments behind bench.py."""
