"""What the hub's watch and the command line's listing ask the API server for."""

# Small enough that parsing one page does not stall the hub's event loop.
PAGE_SIZE = 250
UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"
