"""Each API's request body and answer, one a file."""
