"""Users' files as arrays: tables, columns, edges, molecules and splits."""
