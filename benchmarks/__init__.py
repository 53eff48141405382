"""Speed and memory beside the peers. Run with `python3 run.py bench`."""
