"""Each contestant is a function that takes a Job and returns its Outcome."""
