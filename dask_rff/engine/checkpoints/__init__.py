"""Results of passes that are kept in a folder, so that the same call can resume."""
