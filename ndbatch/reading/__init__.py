"""From a plan and its sources to batches, ahead of the loop."""
