"""The parts of setup.py. They travel in the sdist, and are not installed."""
