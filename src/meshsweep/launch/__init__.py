"""Starting, watching and judging attempts, locally or under a scheduler."""
