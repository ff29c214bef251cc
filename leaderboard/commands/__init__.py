"""The `board`, `bundle` and `upload` commands. Each loads its machinery when it runs, to keep `--help` quick."""
