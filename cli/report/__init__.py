"""The report: `collection` reads artifacts, `comparisons` and `summary` say what they show, and `page` lays it out."""
