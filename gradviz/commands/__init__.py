"""What the magics and the command line share: their options, and a cell or a script as the target of a check."""
