"""From a result to tables, pages and files."""
