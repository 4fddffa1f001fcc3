"""The wire format, the publisher and the subscriber."""
