"""traso beside its peers. docs/benchmarks.md gives the commands and their results."""
