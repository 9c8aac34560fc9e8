"""ndbatch against its peers, as ratios within one run. Run `python -m benchmarks --help`."""
