"""Several models on several benchmarks: one table, one report, and the cleaned benchmarks."""
