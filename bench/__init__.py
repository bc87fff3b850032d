"""The benchmark: optstate beside its peers, with every result checked. `python -m bench --help` says how to run it."""
