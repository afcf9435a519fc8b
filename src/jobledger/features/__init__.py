"""The features that are built on the engine. Each folder has its own tables, SQL and Python."""
