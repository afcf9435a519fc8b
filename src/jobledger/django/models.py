"""Django tells an app of `migrate` only if it has this module."""
