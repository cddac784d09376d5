"""The benchmark (make bench) and the soak test (make soak). docs/performance.md describes the method."""
