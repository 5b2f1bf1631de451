"""A sweep as a whole: what the workflow's rules and the day-to-day commands call."""
