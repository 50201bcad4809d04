"""Times this implementation beside others. docs/performance.md gives the method."""
