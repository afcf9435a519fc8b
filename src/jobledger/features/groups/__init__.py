"""What operators see of groups, and set for them. The turns themselves are in engine/groups."""
