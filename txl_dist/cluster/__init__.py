"""Who this process is among the job's ranks, how they agree, and when they should stop."""
