"""Access to what lies outside the process: AWS accounts, sweep folders, locks and output files."""
