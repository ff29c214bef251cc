"""A board as text, as a web page and as CSV."""
