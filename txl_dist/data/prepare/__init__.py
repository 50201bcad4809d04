"""From documents to a prepared corpus. `pipeline` runs the steps."""
