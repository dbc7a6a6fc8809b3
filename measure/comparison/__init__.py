"""Each strategy against a real prefill."""
