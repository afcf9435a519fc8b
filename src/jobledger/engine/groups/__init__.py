"""Groups take turns within a lane, each under its own limits."""
