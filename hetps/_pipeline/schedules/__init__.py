"""The built-in schedules. Each only orders actions, and `registry` gives it its name."""
