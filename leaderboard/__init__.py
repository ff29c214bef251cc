"""Rows, rankings, the report page, bundling and upload. Nothing here needs torch."""
