"""The commands, with their flags, summary and exit codes. They import `pipeline` only once they run."""
