"""The benchmarks of the two papers, prepared as their published scores require."""
