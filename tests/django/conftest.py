# It has its own settings, and so its own process.
collect_ignore = ["project"]
