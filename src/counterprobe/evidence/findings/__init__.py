"""From the per-sample tables to findings, each against its control."""
