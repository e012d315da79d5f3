"""Turn events into console lines, CI commands, alerts and reports."""
