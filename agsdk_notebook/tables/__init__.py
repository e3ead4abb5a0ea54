"""Table jobs, which send model requests for the rows of a table."""
