"""Protocol tests, for `scipion3 tests` and for pytest alike."""
