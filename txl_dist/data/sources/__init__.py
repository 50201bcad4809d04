"""Finding and reading the documents in a user's files."""
