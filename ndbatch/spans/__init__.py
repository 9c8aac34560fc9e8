"""Reading many rows at once: what lies behind `NDArrayIter`."""
