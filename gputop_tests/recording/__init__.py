"""The folder that a run leaves behind: writing it and reading it back."""
