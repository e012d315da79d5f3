"""The pytest plugin. It runs in the tests' own Python: 3.8 or later, standard library only."""
