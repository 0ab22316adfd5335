"""What a person reads or takes away: messages, tables and files."""
