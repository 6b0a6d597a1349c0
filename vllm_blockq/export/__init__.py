"""`blockq export`: a checkpoint in a format that runs without blockq."""
