"""What a run trains on. Sample n of a step is the same under every layout."""
