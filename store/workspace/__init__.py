"""The store on disk: its artifacts, and the scratch files of running steps."""
