"""One module a command, which it defines as `command`."""
