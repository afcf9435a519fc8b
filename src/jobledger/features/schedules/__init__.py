"""Jobs that are submitted on a schedule, which is declared in code or put at run time."""
