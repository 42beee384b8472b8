"""Access to AWS accounts, sweep folders, locks and output files."""
