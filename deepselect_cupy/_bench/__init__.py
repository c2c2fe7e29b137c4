"""The one timer, and the workloads and reports that use it."""
