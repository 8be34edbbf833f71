"""From a trace and its diagnosis to text and pictures."""
