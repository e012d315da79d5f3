"""The pages of a run's screen: each lays out some widgets and has its own keys."""
