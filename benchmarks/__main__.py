"""The command line."""

from benchmarks.table import main

main()
