"""One short program for each figure of docs/algorithms.md."""
