"""The web console: the operations on clusters as an HTTP API, and a page that uses it."""
