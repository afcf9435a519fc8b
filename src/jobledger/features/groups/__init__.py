"""The operators' view of groups, and their settings. engine/groups makes groups take turns."""
